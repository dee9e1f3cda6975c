"""Copies sequences out of a context and into the cache."""

from turnchain.engines.local.cache import Cache, Saved
from turnchain.engines.local.context import Context
from turnchain.engines.local.sequence import KVSequence

# Fewer tokens than this are read again sooner than their conversation is saved and restored.
_WORTH_SAVING = 128


class Shelf:
    def __init__(self, cache: Cache, *, exact: bool, restores_exactly: bool) -> None:
        self._cache, self._exact, self.restores_exactly = cache, exact, restores_exactly

    def keep(self, context: Context, sequence: KVSequence) -> None:
        """Save an idle sequence's prompt. Models that cannot rewind were saved at checkpoints instead."""
        if context.weights.rewinds and sequence.read:
            sequence.reply = []
            context.cut(sequence.id, sequence.position)
            self.checkpoint(context, sequence)

    def keep_before_cut(self, context: Context, sequence: KVSequence, cells_left: int) -> None:
        if sequence.prompt_cells - cells_left >= _WORTH_SAVING:
            self.keep(context, sequence)

    def checkpoint(self, context: Context, sequence: KVSequence) -> None:
        """Save a sequence as it stands."""
        cache = self._cache
        if (cache.capacity or cache.disk) and not cache.holds(sequence.keys[: sequence.read]):
            cache.add(self.copy(context, sequence))

    def copy(self, context: Context, sequence: KVSequence) -> Saved:
        keys, state = sequence.keys[: sequence.read], context.save(sequence.id)
        if self._exact:
            is_packed = context.window_cells(sequence.id) <= context.weights.sliding_window
            trusted = sequence.exact_prompt and (self.restores_exactly or is_packed)
            return Saved(keys, sequence.cells, state, trusted=trusted)
        tokens = sequence.tokens(0, sequence.read)
        return Saved(keys, sequence.cells, state, conversation=sequence.conversation, tokens=tokens)
