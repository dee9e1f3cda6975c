"""Where sequences lie in a context, and how that context grows. `log` and `lanes` are the two ways."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from turnchain.engines.local.context import Context
from turnchain.engines.local.sequence import KVSequence
from turnchain.engines.local.shelf import Shelf
from turnchain.engines.local.states import Bytes
from turnchain.errors import EngineError

_MOST_WINDOWS = 5
CANNOT_GROW = "The KV cache cannot grow to hold all running replies. Lower parallel or max_tokens."


class Layout(ABC):
    """`open_context` takes a number of cells and of sequences. A lone caller gets one window and one sequence."""

    def __init__(self, open_context: Callable[[int, int], Context], shelf: Shelf, window: int, parallel: int) -> None:
        self._open_context, self._shelf, self._window, self._parallel = open_context, shelf, window, parallel
        self._most_cells = _MOST_WINDOWS * window
        """How far the context grows for new requests. Replies that are already running can take it further."""
        self._context: Context | None = None
        self.held: list[KVSequence] = []
        """The sequences in the context, running or idle, oldest first."""

    @abstractmethod
    def make_room(self, cells: int, queued: int = 1) -> bool:
        """Get ready for one more sequence of this size, the first of `queued`. False if it has to wait."""

    @abstractmethod
    def add(self, sequence: KVSequence) -> None:
        """Give `sequence` an empty place."""

    @abstractmethod
    def branch(self, source: KVSequence, sequence: KVSequence) -> None:
        """Give `sequence` a place that holds its first `read` chunks, which `source` has too."""

    @abstractmethod
    def claim(self, step: Sequence[tuple[KVSequence, int]]) -> None:
        """Get ready to add so many cells to each of these sequences. Their ids may change."""

    @abstractmethod
    def discard(self, idle: KVSequence) -> None:
        """`idle` need not be saved."""

    @property
    def context(self) -> Context:
        if self._context is None:
            self._context = self._open_context(self._window, 1)
        return self._context

    @property
    def running(self) -> list[KVSequence]:
        return [sequence for sequence in self.held if sequence.running]

    @property
    def is_enlarged(self) -> bool:
        return self._context is not None and self._context.sequences > 1

    def set_aside(self) -> None:
        """Empty the context, and keep its idle sequences in the cache."""
        for sequence in self.held:
            if not sequence.running:
                self._shelf.keep(self.context, sequence)
        self.forget()

    def forget(self) -> None:
        self.held = []
        if self._context:
            self._context.clear()

    def close(self) -> None:
        if self._context:
            self._context.close()
        self._context = None

    def _take_over(self, idle: KVSequence, sequence: KVSequence) -> None:
        self._shelf.keep_before_cut(self.context, idle, sequence.cells)
        sequence.id = idle.id
        self.context.cut(sequence.id, sequence.position)
        self.held.remove(idle)
        self.held.append(sequence)

    def _grown(self, needed: float) -> int:
        """The cells for a context that holds `needed`. Sizes are few, so that a steady load soon stops reallocating."""
        cells = self.context.cells
        while needed > cells and cells < self._most_cells:
            cells = min(2 * cells, self._most_cells)
        return cells

    def _rebuild(self, cells: int, sequences: int) -> bool:
        """Put the running sequences into an empty context of this size. False if it had to keep its old size."""
        running = self.running
        states = [self.context.save(sequence.id) if sequence.cells else None for sequence in running]
        self.set_aside()
        before, resized = (self.context.cells, self.context.sequences), True
        if (cells, sequences) != before:
            self.close()
            try:
                self._context = self._open_context(cells, sequences)
            except EngineError:
                self._context, resized = self._open_context(*before), False
                self._most_cells = 0 if before[1] == 1 else before[0]
        for sequence, state in zip(running, states, strict=True):
            sequence.id = len(self.held)
            self.held.append(sequence)
            if state is not None:
                self._put_back(sequence, state)
        return resized

    def _put_back(self, sequence: KVSequence, state: Bytes) -> None:
        self.context.put_back(sequence.id, state)
        sequence.exact_prompt &= self._shelf.restores_exactly
