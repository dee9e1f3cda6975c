"""With `exact=False`, moves a conversation's cells forward when its window is cut, instead of reading them again.

The cells that stay were computed while the dropped ones could still be seen, so the result is close but not exact.
"""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from turnchain.engines.local.context import Context

# Fewer tokens than this are read again sooner than they are moved.
WORTH_SHIFTING = 64
_MOST_TRIES = 32


@dataclass(frozen=True)
class Cut:
    """The new prompt begins with the old one's first `start` tokens, and goes on with `kept` more from `resume`."""

    start: int
    resume: int
    kept: int

    @property
    def reused(self) -> int:
        return self.start + self.kept


def find_cut(old: array[int], new: array[int]) -> Cut | None:
    """The one stretch whose removal from `old` lets it match the most of `new`."""
    before, after = np.frombuffer(old, np.int32), np.frombuffer(new, np.int32)
    start = _matching(before, after)
    rest = after[start:]
    if min(len(rest), len(before) - start) < WORTH_SHIFTING:
        return None
    stretches = np.lib.stride_tricks.sliding_window_view(before[start:], WORTH_SHIFTING)
    places = start + np.flatnonzero((stretches == rest[:WORTH_SHIFTING]).all(axis=1))
    cuts = (Cut(start, resume, _matching(before[resume:], rest)) for resume in places[:_MOST_TRIES].tolist())
    return max(cuts, key=lambda cut: cut.kept, default=None)


def _matching(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def apply_cut(context: Context, sequence: int, cut: Cut) -> None:
    context.cut(sequence, cut.resume + cut.kept)
    context.cut(sequence, cut.start, cut.resume)
    # Attention costs as much as the last cell in use lies deep, so the hole is closed too.
    state = context.save(sequence)
    context.cut(sequence, 0)
    context.put_back(sequence, state)
    context.shift(sequence, cut.resume, cut.start)
