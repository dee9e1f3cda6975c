"""The search behind every "as much as fits"."""

from bisect import bisect_right
from collections.abc import Callable


def largest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `limit` that fits, or 0. Probes grow from below, so cost follows the answer."""
    low, high = 0, 1
    while high <= limit and fits(high):
        low, high = high, high * 4
    return bisect_right(range(min(high, limit + 1)), False, lo=low + 1, key=lambda number: not fits(number)) - 1
