"""Reads ahead between requests, and works out from the machine's speed how far ahead that has to be."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from turnchain.engines.local.pool import Pool
from turnchain.engines.local.sequence import KVSequence

Likely = Callable[[], Iterable[KVSequence]]
"""Gives the opening of the next prompt, and then that of the one after a cut."""
_FEWEST_TURNS, _MOST_TURNS = 3, 12
# A cut leaves a little over half a window, and a pause also has the last turn to read, once in each window.
_LEFT_BY_A_CUT, _FREE_SHARE_OF_PAUSE = 0.6, 0.5
_REMEMBERED = 16


def turns_ahead(seconds_to_read: float, pause: float) -> int:
    """How many turns before a cut to start on the window behind it. One is spare, since turns differ in length."""
    pauses = math.ceil(seconds_to_read / max(_FREE_SHARE_OF_PAUSE * pause, 1e-3))
    return min(max(pauses + 1, _FEWEST_TURNS), _MOST_TURNS)


class Pace:
    """How fast prompts have lately been read, and how long the pauses were."""

    def __init__(self) -> None:
        self._readings: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)
        self._pauses: deque[float] = deque(maxlen=_FEWEST_TURNS)
        self._idle_since: float | None = None

    def note_reading(self, tokens: int, seconds: float) -> None:
        self._readings.append((tokens, seconds))

    def note_idle(self) -> None:
        self._idle_since = time.monotonic()

    def note_busy(self) -> None:
        if self._idle_since is not None:
            self._pauses.append(time.monotonic() - self._idle_since)
        self._idle_since = None

    def turns_ahead(self, window: int) -> int:
        if not (self._readings and self._pauses):
            return _MOST_TURNS
        tokens, seconds = map(sum, zip(*self._readings, strict=True))
        return turns_ahead(_LEFT_BY_A_CUT * window * seconds / tokens, min(self._pauses))


class Pauses:
    """`is_wanted` tells whether a request has come."""

    def __init__(self, pool: Pool, is_wanted: Callable[[], bool]) -> None:
        self._pool, self._is_wanted = pool, is_wanted
        self._reading: tuple[int, bytes] | None = None
        """The index and key of the last chunk in the evaluation that is under way."""

    def is_reading_for(self, sequence: KVSequence) -> bool:
        """Whether `sequence` would only have to repeat that evaluation if it were stopped. Any thread may ask."""
        index, key = self._reading or (0, b"")
        return sequence.keys[index : index + 1] == [key]

    def use(self, likely: Likely | None) -> None:
        if likely:
            self._read_ahead(likely)
        if self._pool.cache.disk and not self._is_wanted():
            self._pool.save_idle()
            while not self._is_wanted() and self._pool.cache.flush(1):
                pass

    def _read_ahead(self, likely: Likely) -> None:
        openings = iter(likely())
        if not (following := next(openings, None)):
            return
        unread = replace(following, reply=[])
        self._read(following)
        if self._is_wanted() or self._pool.shifts or not self._pool.can_keep_two():
            return
        for after_cut in islice(openings, 1):
            self._read(after_cut)
            # Most turns are not the one with the cut, so theirs is the window to leave in place.
            self._read(unread)

    def _read(self, opening: KVSequence) -> None:
        if self._is_wanted() or not self._pool.admit(opening):
            return
        try:
            while opening.unread and not self._is_wanted():
                last = self._pool.next_stop(opening) - 1
                self._reading = last, opening.keys[last]
                self._pool.read([opening])
        finally:
            self._reading = None
            self._pool.release(opening)
