"""The layout for flash attention: all sequences lie in one run of cells, and share those of a common opening.

Attention adds up a sequence's cells in the order they lie in, so exact replies need them in the order of their
positions. The cells are therefore a log: cells and sequence ids are only appended, and when either runs out, the
running sequences are saved, the context is cleared (or made larger) and they are put back.
"""

from collections.abc import Sequence

from turnchain.engines.local.layout import CANNOT_GROW, Layout
from turnchain.engines.local.sequence import KVSequence
from turnchain.errors import EngineError

_FULL_ENOUGH = 0.75


class Log(Layout):
    _shared = 0
    """How many of the held sequences' cells are another's too, and so take no room."""

    def make_room(self, cells: int, queued: int = 1) -> bool:
        if not (running := self.running):
            # A lone request starts at the first cell, as it would in a new process.
            if len(self.held) > 1:
                self.set_aside()
            return True
        # A window is left over for the log to run on in.
        if sum(sequence.needs for sequence in running) + cells > self._most_cells - self._window:
            return False
        if len(self.held) < self.context.sequences and cells <= self._free:
            return True
        # A recurrent state is allocated per sequence id; otherwise ids are nearly free.
        ids = self._parallel + 1 if self.context.weights.recurrent else self._parallel * 4
        return self._compact(cells, ids)

    def add(self, sequence: KVSequence) -> None:
        if not self.running:
            self.set_aside()
        sequence.id = len(self.held)
        self.held.append(sequence)

    def branch(self, source: KVSequence, sequence: KVSequence) -> None:
        if self.running:
            self.add(sequence)
            self.context.share(source.id, sequence.id, sequence.position)
            self._shared += sequence.cells
        else:
            self._take_over(source, sequence)

    def claim(self, step: Sequence[tuple[KVSequence, int]]) -> None:
        cells = sum(count for _, count in step)
        if cells > self._free and not self._compact(cells, self.context.sequences):
            raise EngineError(CANNOT_GROW)

    def discard(self, idle: KVSequence) -> None:
        # Beside others it stays, since its cells may be theirs too.
        if self.held == [idle]:
            self.forget()

    def forget(self) -> None:
        super().forget()
        self._shared = 0

    @property
    def _free(self) -> int:
        return self.context.cells - sum(sequence.cells for sequence in self.held) + self._shared

    def _compact(self, more_cells: int, sequences: int) -> bool:
        needed = sum(sequence.needs for sequence in self.running) + more_cells
        cells = self._grown(needed / _FULL_ENOUGH)
        while needed > cells:
            cells += self._window
        return self._rebuild(cells, sequences)
