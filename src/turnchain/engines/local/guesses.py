"""Guesses how a reply goes on while it repeats earlier text, so that several tokens can be checked in one step."""

import operator
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle, islice
from statistics import median

WIDTHS = (2, 3, 4, 8)
"""The tokens in a step with guesses, the reply's own last one included."""
_SIZE = array("i").itemsize
# How many of the last tokens have stood together before, and how often the next one then follows suit. These are only
# where a reply starts: it learns its own rates from each token, whether or not that was guessed.
_MATCHES, _FIRST_RATES = (1, 2, 3, 4, 8), (0.15, 0.3, 0.45, 0.6, 0.9)
_LEARNING_RATE = 0.1
# What each further token adds to a step, as a share of a single one, until that has been measured.
_FIRST_COST = 0.4
_SAMPLES, _FORGET_AFTER_STEPS = 5, 256
# A change of width costs llama.cpp a new graph, so a guess has to promise more than to break even.
_LEAST_GAIN = 1.15


class Guesser:
    """Follows one reply, and the latest earlier place in it or its prompt that ends in the same tokens."""

    def __init__(self, prompt: Iterable[array[int]]) -> None:
        self._seen = bytearray().join(prompt)
        self._rates = list(_FIRST_RATES)
        self._matched = 0
        self._next = 0
        """Where the bytes after that earlier place begin."""

    def add(self, tokens: list[int]) -> None:
        for token in tokens:
            self._seen += array("i", [token])
            if self._matched:
                was_right = self._seen[self._next : self._next + _SIZE] == self._seen[-_SIZE:]
                kind = _kind(self._matched)
                self._rates[kind] += _LEARNING_RATE * (was_right - self._rates[kind])
                self._matched, self._next = (self._matched + 1, self._next + _SIZE) if was_right else (0, 0)
            self._look_for_longer_match()

    def _look_for_longer_match(self) -> None:
        seen = self._seen
        for length in _MATCHES[bisect_right(_MATCHES, self._matched) :]:
            ending = seen[-length * _SIZE :]
            at = seen.rfind(ending, 0, len(seen) - _SIZE)
            while at > 0 and at % _SIZE:
                at = seen.rfind(ending, 0, at + len(ending) - 1)
            if at < 0:
                return
            self._matched, self._next = length, at + len(ending)

    def guesses(self, most: int) -> list[int]:
        following = array("i", self._seen[self._next : self._next + most * _SIZE]) if self._matched else ()
        # A place so near that it runs into the end means that the reply is going round in a loop.
        return list(islice(cycle(following), most))

    def chances(self, most: int) -> list[float]:
        """For each guess, how likely it is that it and all before it are right."""
        rates = (self._rates[_kind(self._matched + ahead)] for ahead in range(most if self._matched else 0))
        return list(accumulate(rates, operator.mul))


def _kind(matched: int) -> int:
    return bisect_right(_MATCHES, matched) - 1


class StepCosts:
    """What a step of each width has lately cost on this machine, in single steps."""

    def __init__(self) -> None:
        self._single_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._costs = {width: deque([_first_cost(width)] * 2, maxlen=_SAMPLES) for width in WIDTHS}
        self._singles = 0

    def note(self, width: int, seconds: float) -> None:
        if width == 1:
            self._single_seconds.append(seconds)
            self._singles += 1
            # A width that was timed in a busy moment would otherwise never be tried again.
            for wider in WIDTHS if self._singles % _FORGET_AFTER_STEPS == 0 else ():
                self._costs[wider].append(_first_cost(wider))
        elif self._single_seconds:
            self._costs[width].append(seconds / median(self._single_seconds))

    def of(self, width: int) -> float:
        return median(self._costs[width])


def _first_cost(width: int) -> float:
    return 1 + _FIRST_COST * (width - 1)


def best_width(chances: Sequence[float], costs: StepCosts) -> int:
    """The width that promises the most tokens for its cost, or 1 if no guess is worth making."""
    gains = {width: (1 + sum(chances[: width - 1])) / costs.of(width) for width in WIDTHS if width <= len(chances) + 1}
    best = max(gains, key=gains.__getitem__, default=1)
    return best if gains.get(best, 0) >= _LEAST_GAIN else 1
