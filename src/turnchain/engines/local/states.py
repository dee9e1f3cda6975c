"""Lets a saved sequence move between contexts with different numbers of lanes, which llama.cpp by itself refuses.

A state is a series of 32-bit words: a magic number, a sequence id, the number of lanes, and for each lane its number of
cells. The cells' data follows the one number that is not 0. It may be restored from any lane, so here it is always put
in the first, and enough zeros are kept behind it for any number of further lanes.
"""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_WORD = 4
_LANES_AT, _HEADER = 2 * _WORD, 3 * _WORD
_SPARE = 256 * _WORD


def buffer_for(size: int) -> Bytes:
    state = np.empty(size + _SPARE, np.uint8)
    state[size:] = 0
    return state


def from_lane(state: Bytes, lane: int) -> Bytes:
    """Drops the zeros of the lanes before `lane` by moving the header over them, so the data is not copied."""
    start = lane * _WORD
    state[start : start + _HEADER] = state[:_HEADER].copy()
    return state[start:]


def set_lanes(state: Bytes, lanes: int) -> None:
    state[_LANES_AT:_HEADER] = np.array([lanes], np.uint32).view(np.uint8)
