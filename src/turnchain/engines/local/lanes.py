"""The layout for plain attention: each sequence has a lane of cells to itself, and all lanes are of one length.

Plain attention visits every cell that lies with a sequence's own, and rounds by where they lie. In a lane there are no
others and the first token is in the first cell, so a reply in company costs what it does alone, with the same numbers.
"""

import math
from collections.abc import Sequence

from turnchain.engines.local.context import CELL_UNIT
from turnchain.engines.local.layout import CANNOT_GROW, Layout
from turnchain.engines.local.sequence import KVSequence
from turnchain.errors import EngineError

# Copying this many cells takes about as long as reading a token, or as one more pass over the weights.
_CELLS_A_STEP = 128


class Lanes(Layout):
    _split_steps = 0
    """How many steps have paid for a gap between their lanes since a sequence was last moved."""

    def make_room(self, cells: int, queued: int = 1) -> bool:
        running = self.running
        if len(running) < self.context.sequences and cells <= self._length:
            return True
        length = _rounded(max([cells, *(sequence.needs for sequence in running)]))
        # Room for the whole queue at once spares the running sequences a move at each doubling.
        lanes = min(len(running) + queued, self._parallel, self._most_cells // length)
        if lanes > len(running) and self._divide(length, lanes):
            return True
        if not running:
            # The next context is a lone caller's, which holds any request.
            self.set_aside()
            self.close()
        return not running

    def add(self, sequence: KVSequence) -> None:
        taken = {other.id for other in self.held}
        lane = next((lane for lane in range(self.context.sequences) if lane not in taken), None)
        if lane is None:
            lane = next(other.id for other in self.held if not other.running)
            self._vacate(lane)
        sequence.id = lane
        self.held.append(sequence)

    def branch(self, source: KVSequence, sequence: KVSequence) -> None:
        if not source.running:
            return self._take_over(source, sequence)
        self.add(sequence)
        if sequence.cells * _CELLS_A_STEP < source.cells:
            sequence.read = 0
        else:
            self._put_back(sequence, self.context.save(source.id))
            self.context.cut(sequence.id, sequence.position)

    def claim(self, step: Sequence[tuple[KVSequence, int]]) -> None:
        longest = max(sequence.cells + count for sequence, count in step)
        if longest > self._length and not self._divide(_rounded(min(2 * longest, self._window)), len(self.running)):
            raise EngineError(CANNOT_GROW)
        if len(step) > 1:
            self._close_gap([sequence for sequence, _ in step])

    def discard(self, idle: KVSequence) -> None:
        self.context.cut(idle.id, 0)
        self.held.remove(idle)

    @property
    def _length(self) -> int:
        return self.context.cells // self.context.sequences

    def _divide(self, length: int, lanes: int) -> bool:
        """Make at least so many lanes of at least this length, and use up the rest of the memory for more or longer."""
        cells = max(self._grown(length * lanes), length * lanes)
        lanes = min(cells // length, self._parallel)
        length = min(cells // lanes // CELL_UNIT * CELL_UNIT, _rounded(self._window))
        return self._rebuild(length * lanes, lanes)

    def _close_gap(self, together: list[KVSequence]) -> None:
        """llama.cpp makes a pass for each run of neighbouring lanes. Move a sequence once those have cost as much."""
        last = max(together, key=lambda sequence: sequence.id)
        busy = {sequence.id for sequence in self.running}
        gaps = [lane for lane in range(min(sequence.id for sequence in together), last.id) if lane not in busy]
        self._split_steps += bool(gaps)
        if gaps and self._split_steps * _CELLS_A_STEP >= last.cells:
            self._vacate(gaps[0])
            state = self.context.save(last.id)
            self.context.cut(last.id, 0)
            last.id, self._split_steps = gaps[0], 0
            self._put_back(last, state)

    def _vacate(self, lane: int) -> None:
        for idle in [sequence for sequence in self.held if sequence.id == lane]:
            self._shelf.keep(self.context, idle)
            self.discard(idle)


def _rounded(cells: int) -> int:
    return math.ceil(cells / CELL_UNIT) * CELL_UNIT
