"""Finds out whether this build's kernels give a token the same numbers in company as alone.

Logits would not tell: activations are rounded to eight bits before each product, which often hides a difference. So
the trials run in a small context of their own, and compare the raw result of every matrix product and attention.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import xxhash

from turnchain.engines.local.context import Context, Interrupt, Run
from turnchain.engines.local.guesses import WIDTHS
from turnchain.engines.local.native import ggml, llama
from turnchain.engines.local.weights import Weights
from turnchain.engines.settings import LocalSettings
from turnchain.errors import EngineError

_WATCHED = (b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT")
# Plain attention's own products also cover cells that are masked, so its result is watched in their place.
_INSIDE_ATTENTION, _AFTER_ATTENTION = (b"kq", b"kqv"), b"kqv_out"
_CELLS, _LANE = 512, 256
# Where llama.cpp changes its attention kernel: at this many tokens in a step, and past this many cells.
_TILE, _DEEP = 64, 256
# Where its matrix kernels have all changed to those for a batch.
_BATCH = 8


@dataclass(frozen=True)
class Exactness:
    anywhere: bool = False
    """A sequence's numbers do not depend on where in the pool its cells lie."""
    together: bool = False
    """Nor on how many sequences share a decoding step."""


def works_in_lanes(weights: Weights, settings: LocalSettings) -> bool:
    """Whether the model can have a cache of these types, with states that `states` can move from lane to lane."""
    if not weights.rewinds:
        return False
    stop = Interrupt()
    with suppress(EngineError):
        # A watcher that asks to see a node and then says stop makes an evaluation claim its cells and compute nothing.
        watcher = llama.ggml_backend_sched_eval_callback(lambda tensor, is_asking, _: is_asking)
        with closing(Context(weights, settings, 2 * _LANE, 2, stop, watcher, lanes=True)) as context:
            context.evaluate([(0, 0, [0])], "none")
            state = context.save(0)
        with closing(Context(weights, settings, _LANE, 1, stop, lanes=True)) as context:
            return context.restore(0, state)
    return False


class Probe:
    """Each trial runs when it is first needed. GPU kernels are also chosen by length, which no short trial covers."""

    def __init__(self, weights: Weights, settings: LocalSettings) -> None:
        self._weights, self._settings = weights, settings
        self.has_lanes = settings.flash_attn is False and works_in_lanes(weights, settings)
        length = _BATCH if self.has_lanes else _TILE
        self._tokens = [(7919 * index) % weights.vocabulary_size for index in range(1, length + 1)]
        self._states: list[xxhash.xxh3_64] = []

    @property
    def restores_exactly(self) -> bool:
        """A saved sliding window lacks its oldest cells. Only the CPU's flash attention is blind to the shift."""
        return not self._weights.sliding or (self._settings.flash_attn is not False and not self._weights.on_gpu)

    @cached_property
    def in_company(self) -> Exactness:
        # With no memory to spare for the trial, nothing is promised.
        with suppress(EngineError):
            if not self._weights.on_gpu:
                return self._try_company()
        return Exactness()

    def _try_company(self) -> Exactness:
        parallel, tokens = self._settings.parallel, self._tokens
        with self._context(parallel + 1) as context:

            def step(sequences: Sequence[int], index: int) -> set[bytes]:
                return set(
                    self._trace(context, [(sequence, len(tokens) + index, tokens[:1]) for sequence in sequences])
                )

            widths = [2, min(7, parallel), parallel]
            first = self._trace(context, [(0, 0, tokens)])
            alone = [step([0], index) for index in range(len(widths))]
            anywhere = together = self._trace(context, [(1, 0, tokens)]) == first
            for index, (narrower, width) in enumerate(pairwise([1, *widths])):
                for sequence in range(narrower + 1, width + 1):
                    context.share(1, sequence)
                together = together and step(range(1, width + 1), index) == alone[index]
        return Exactness(anywhere, together)

    @cached_property
    def widest_step(self) -> int:
        """How many tokens of one sequence can be taken back, and if need be get the same numbers as one by one."""
        if self._weights.recurrent or (self._settings.exact and self._weights.on_gpu):
            return 1
        if not self._settings.exact:
            return max(WIDTHS)
        widest, token = 1, self._tokens[:1]
        # With no memory to spare for the trial, the reply goes on without guesses.
        with suppress(EngineError), self._context(1) as context:
            # Untraced, this only claims cells, so the trial is deep at no cost.
            context.evaluate([(0, 0, token * _DEEP)], "none")
            singly: list[bytes] = []
            for width in WIDTHS:
                singly += (self._trace(context, [(0, _DEEP + at, token)])[0] for at in range(len(singly), width))
                context.cut(0, _DEEP)
                with context.row_by_row():
                    together = self._trace(context, [(0, _DEEP, token * width)])
                # Tokens that all look alike would mean that the trial computed nothing.
                if together != singly or len(set(singly)) < width:
                    break
                widest = width
        return widest

    @contextmanager
    def _context(self, sequences: int) -> Iterator[Context]:
        watcher, stop = llama.ggml_backend_sched_eval_callback(self._watch), Interrupt()
        cells = max(_CELLS, _LANE * sequences * self.has_lanes)
        context = Context(self._weights, self._settings, cells, sequences, stop, watcher, lanes=self.has_lanes)
        with closing(context):
            yield context

    def _trace(self, context: Context, runs: list[Run]) -> list[bytes]:
        """For each token, a hash of all that was computed for it."""
        states = self._states = [xxhash.xxh3_64() for _, _, tokens in runs for _ in tokens]
        try:
            context.evaluate(runs, "all" if len(states) <= context.most_outputs else "last")
        finally:
            self._states = []
        return [state.digest() for state in states]

    def _watch(self, tensor: int, is_asking: bool, _: object) -> bool:
        """llama.cpp asks whether to show a node, shows it once it is computed, and stops if the answer is False."""
        if not self._states:
            return is_asking
        if is_asking:
            name = ggml.ggml_get_name(tensor).partition(b"-")[0]
            return name == _AFTER_ATTENTION or (name not in _INSIDE_ATTENTION and ggml.ggml_op_desc(tensor) in _WATCHED)
        # Tokens are the outermost dimension. Where they are not, hashes differ, which errs on the safe side.
        data = memoryview(ctypes.string_at(ggml.ggml_get_data(tensor), ggml.ggml_nbytes(tensor)))
        size = len(data) // len(self._states)
        for index, state in enumerate(self._states):
            state.update(data[index * size : (index + 1) * size])
        return True
