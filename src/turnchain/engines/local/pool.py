"""Starts each sequence from the most that is already known of its prompt, evaluates it, and notes if it stays exact."""

from collections.abc import Sequence
from functools import partial

from turnchain.engines.local.cache import Cache, Saved
from turnchain.engines.local.chunks import LONGEST, Picture, common_length
from turnchain.engines.local.context import Context, Interrupt, Interrupted, Logits
from turnchain.engines.local.lanes import Lanes
from turnchain.engines.local.layout import Layout
from turnchain.engines.local.log import Log
from turnchain.engines.local.probe import Probe
from turnchain.engines.local.sequence import KVSequence
from turnchain.engines.local.shelf import Shelf
from turnchain.engines.local.shifting import WORTH_SHIFTING, Cut, apply_cut, find_cut
from turnchain.engines.local.steps import Company
from turnchain.engines.local.weights import Weights
from turnchain.engines.settings import LocalSettings

Tokens = tuple[KVSequence, Sequence[int]]
# Fewer tokens than this are read sooner than a saved conversation that begins with them is restored.
_WORTH_RESTORING = 16
_CHECKPOINTS_WITHIN = 1024


class Pool:
    def __init__(self, weights: Weights, settings: LocalSettings, window: int, cache: Cache, stop: Interrupt) -> None:
        self._weights, self.exact, self.cache = weights, settings.exact, cache
        self._slides = weights.sliding and not settings.swa_full
        self.probe = Probe(weights, settings)
        self._shelf = Shelf(cache, exact=settings.exact, restores_exactly=self.probe.restores_exactly)
        kind = Lanes if self.probe.has_lanes else Log
        open_context = partial(Context, weights, settings, stop=stop, lanes=self.probe.has_lanes)
        self.layout: Layout = kind(open_context, self._shelf, window, settings.parallel)

    @property
    def context(self) -> Context:
        return self.layout.context

    @property
    def shifts(self) -> bool:
        """Whether a cut costs no reading."""
        return not self.exact and self._weights.rewinds and self.context.can_shift

    def company_for(self, sequence: KVSequence) -> Company:
        if not sequence.must_be_exact:
            return Company.STEPS
        exactness = self.probe.in_company
        if not (exactness.anywhere and self.probe.restores_exactly):
            return Company.NONE
        return Company.STEPS if exactness.together else Company.CONTEXT

    def is_about_to_read(self, sequence: KVSequence) -> bool:
        """Whether a running request is on its way through this one's opening, which is then worth waiting for."""
        wanted = sequence.reusable
        return any(common_length(other.keys, wanted) > other.read for other in self.layout.running)

    def admit(self, sequence: KVSequence, queued: int = 1) -> bool:
        """Give `sequence` a place that holds as much of its prompt as is known. False if it has to wait."""
        layout = self.layout
        is_alone = not layout.running
        if self.exact and is_alone and len(layout.held) > 1 and not self.probe.in_company.anywhere:
            layout.set_aside()
        if not layout.make_room(sequence.needs, queued):
            return False
        self._start(sequence, exact=self.exact and (is_alone or sequence.must_be_exact))
        sequence.exact_prompt &= self.exact
        if not self._weights.rewinds:
            sequence.checkpoints = {sequence.settled, self.cache.longest_shared(sequence.reusable)}
            if sequence.read and sequence.read == sequence.settled:
                self._shelf.checkpoint(self.context, sequence)
        return True

    def _start(self, sequence: KVSequence, *, exact: bool) -> None:
        """From the best of: a cut conversation, a saved state, a sequence in the context, and nothing."""
        layout, wanted = self.layout, sequence.reusable
        sources = [other for other in layout.held if other.exact_prompt or not exact]
        source = max(sources, key=lambda other: (self._shared(other, wanted), not other.running), default=None)
        shared = self._shared(source, wanted) if source else 0
        too_few = sum(chunk.cells < _WORTH_RESTORING for chunk in sequence.chunks[:_WORTH_RESTORING])
        saved, length = self.cache.find(wanted, longer_than=max(shared, too_few), trusted=exact) or (None, shared)
        # A shift that is interrupted spoils the cells, so a pause never makes one.
        if self.shifts and sequence.reserve and self._start_behind_cut(sequence, longer_than=length):
            return
        if saved and layout.make_room(max(sequence.needs, saved.cells)):
            if self._restore(sequence, saved):
                sequence.read = length
                if self._weights.rewinds:
                    self.context.cut(sequence.id, sequence.position)
        elif source and shared and source in layout.held:
            sequence.read, sequence.exact_prompt = shared, source.exact_prompt
            layout.branch(source, sequence)
        else:
            layout.add(sequence)

    def _shared(self, other: KVSequence, wanted: list[bytes]) -> int:
        shared = min(common_length(other.keys, wanted), other.read)
        if self._weights.recurrent:
            # Its state can only go on from where it stands, and in one sequence.
            return shared if shared == other.read and not (other.reply or self.layout.running) else 0
        if (
            shared
            and self._weights.sliding
            and not self.context.can_rewind(other.id, other.chunks[shared - 1].position)
        ):
            return 0
        return shared

    def _restore(self, sequence: KVSequence, saved: Saved) -> bool:
        """Place `sequence`, with all of `saved` in it. If llama.cpp refuses that, the place is empty."""
        self.layout.add(sequence)
        restored = self.context.restore(sequence.id, saved.state)
        sequence.exact_prompt = saved.trusted or not restored
        return restored

    def _start_behind_cut(self, sequence: KVSequence, *, longer_than: int) -> bool:
        found = self._before_cut(sequence, longer_than + WORTH_SHIFTING)
        if not found or not self.layout.make_room(max(sequence.needs, found[0].cells)):
            return False
        saved, cut = found
        if self._restore(sequence, saved):
            apply_cut(self.context, sequence.id, cut)
            sequence.read = cut.reused
        return True

    def _before_cut(self, sequence: KVSequence, least: int) -> tuple[Saved, Cut] | None:
        """This conversation as it stood before a cut. Never another, since shifted cells echo what was dropped."""
        name, length = sequence.conversation, len(sequence.reusable)
        if not name or length < least or not (tokens := sequence.tokens(0, length)):
            return None
        for idle in (other for other in self.layout.held if other.conversation == name and not other.running):
            if (old := idle.tokens(0, idle.read)) and (cut := find_cut(old, tokens)) and cut.reused >= least:
                state = self._shelf.copy(self.context, idle)
                self.layout.discard(idle)
                return state, cut
        for saved in self.cache.of_conversation(name):
            if saved.tokens and (cut := find_cut(saved.tokens, tokens)) and cut.reused >= least:
                return saved, cut
        return None

    def next_stop(self, sequence: KVSequence) -> int:
        return sequence.next_stop(0 if self.exact else LONGEST)

    def read(self, sequences: Sequence[KVSequence]) -> dict[KVSequence, int]:
        """Evaluate the next piece of each prompt. Gives the row of logits for each that is ready to be answered."""
        stops = {sequence: self.next_stop(sequence) for sequence in sequences}
        ready = [sequence for sequence, stop in stops.items() if sequence.reserve and stop == len(sequence.chunks)]
        texts, rows = [], {}
        try:
            for sequence, stop in stops.items():
                if (tokens := sequence.tokens(sequence.read, stop)) is not None:
                    texts.append((sequence, tokens))
                elif isinstance(picture := sequence.chunks[sequence.read].content, Picture):
                    self._claim([(sequence, picture.cells)])
                    picture.evaluate(self.context, sequence.id, sequence.position)
                    self._note_read(sequence, stop)
            if texts:
                rows = self._evaluate(texts, "last" if ready else "none")
        except Interrupted:
            if self._weights.recurrent:
                self.layout.forget()
            raise
        for sequence, _ in texts:
            self._note_read(sequence, stops[sequence])
        return {sequence: rows[sequence][0] for sequence in ready}

    def _note_read(self, sequence: KVSequence, stop: int) -> None:
        sequence.read = stop
        sequence.exact_prompt &= self._is_exact(1)
        if stop in sequence.checkpoints:
            self._shelf.checkpoint(self.context, sequence)

    def decode(self, steps: Sequence[Tokens], logits: Logits = "last") -> list[int]:
        """Evaluate the newest tokens of several replies together. Gives the rows of their logits.

        Logits for "all" tokens are for one reply whose tokens are guesses.
        """
        rows, exact = self._evaluate(steps, logits), self._is_exact(len(steps))
        for sequence, tokens in steps:
            sequence.reply += tokens
            sequence.exact_reply &= exact
        return [row for sequence, _ in steps for row in rows[sequence]]

    def _evaluate(self, steps: Sequence[Tokens], logits: Logits) -> dict[KVSequence, list[int]]:
        self._claim([(sequence, len(tokens)) for sequence, tokens in steps])
        # llama.cpp takes lanes in one pass only if they come in order.
        steps = sorted(steps, key=lambda step: step[0].id)
        runs = [(sequence.id, sequence.position, tokens) for sequence, tokens in steps]
        if logits == "all":
            with self.context.row_by_row(self.exact and len(steps[0][1]) > 1):
                return {steps[0][0]: self.context.evaluate(runs, logits)}
        rows = self.context.evaluate(runs, logits)
        return {sequence: [row] for (sequence, _), row in zip(steps, rows, strict=False)}

    def _claim(self, step: Sequence[tuple[KVSequence, int]]) -> None:
        self.layout.claim(step)
        sequence, cells = step[0]
        if sequence.unread:
            # Where the window is packed must not depend on the chunk that follows, which another prompt may not have.
            cells = max(cells, LONGEST)
        if self._slides and len(self.layout.held) == 1 and self.context.slide(sequence.id, cells):
            # Where the kernels notice a move, only a state that has just been packed can serve an exact request.
            is_near_the_end = 0 < sequence.unread <= _CHECKPOINTS_WITHIN
            if self.exact and is_near_the_end and not self.probe.restores_exactly:
                self._shelf.checkpoint(self.context, sequence)

    def widest_step(self) -> int:
        """How many tokens a lone reply may take in one step, and give back."""
        if self.exact and len(self.layout.held) > 1 and not self.probe.in_company.anywhere:
            return 1
        # Guesses would change when the window is packed.
        if self.exact and self._slides and not self.probe.restores_exactly:
            return 1
        return self.probe.widest_step

    def take_back(self, sequence: KVSequence, count: int) -> None:
        """Forget the wrong guesses that end the last step."""
        if count:
            del sequence.reply[-count:]
            self.context.cut(sequence.id, sequence.position)

    def _is_exact(self, width: int) -> bool:
        if not self.exact or len(self.layout.held) == 1:
            return self.exact
        return self.probe.in_company.anywhere if width == 1 else self.probe.in_company.together

    def release(self, sequence: KVSequence) -> None:
        """Its request has ended. It stays in the context until its place is needed."""
        sequence.running = False
        if not self.exact and sequence.reply:
            sequence.keep_reply()
            if not self._weights.rewinds:
                self._shelf.checkpoint(self.context, sequence)

    def save_idle(self) -> None:
        """Copy what the context holds into the cache, when nothing is running."""
        if len(self.layout.held) == 1:
            self._shelf.keep(self.context, self.layout.held[0])
        else:
            self.layout.set_aside()

    def can_keep_two(self) -> bool:
        """Whether the cache can hold the current conversation while another window is read."""
        sizes = (self.context.state_size(sequence.id) for sequence in self.layout.held)
        return bool(self.cache.disk) or all(size <= self.cache.capacity for size in sizes)
