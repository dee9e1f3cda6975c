"""Message positions held as ranges, so that dropping 100,000 messages costs no more than dropping ten."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, overload


class Shortening(NamedTuple):
    """The message at `position` is shown as its first `head` and last `tail` characters."""

    position: int
    head: int
    tail: int


class Excerpt(NamedTuple):
    """The characters from `start` to `stop` of the message at `position`."""

    position: int
    start: int
    stop: int


class Indices(Sequence[int]):
    """Ascending integers. Equal to a list, tuple or range with the same items."""

    __slots__ = ("ranges",)

    def __init__(self, ranges: Iterable[Sequence[int]] = ()) -> None:
        merged: list[tuple[int, int]] = []
        for start, stop in sorted((start, stop) for start, stop in ranges if start < stop):
            if merged and start <= merged[-1][1]:
                start, earlier_stop = merged.pop()
                stop = max(stop, earlier_stop)
            merged.append((start, stop))
        self.ranges = tuple(merged)

    @classmethod
    def of(cls, positions: Iterable[int]) -> Indices:
        return cls((position, position + 1) for position in positions)

    def complement(self, length: int) -> Indices:
        """The positions below `length` that are not in here."""
        edges = [0, *(min(edge, length) for edge in chain.from_iterable(self.ranges)), length]
        return Indices(zip(edges[::2], edges[1::2], strict=True))

    def shifted(self, by: int) -> Indices:
        return Indices((max(start + by, 0), stop + by) for start, stop in self.ranges)

    def select(self, inner: Indices) -> Indices:
        """The items at the positions `inner`."""
        found, offset = [], 0
        for start, stop in self.ranges:
            found += [(max(start, start + a - offset), min(stop, start + b - offset)) for a, b in inner.ranges]
            offset += stop - start
        return Indices(found)

    def __or__(self, other: Indices) -> Indices:
        return Indices(self.ranges + other.ranges)

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(range(*span) for span in self.ranges)

    def __contains__(self, index: object) -> bool:
        return any(index in range(*span) for span in self.ranges)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        if isinstance(index, slice):
            return list(self)[index]
        position = range(len(self))[index]
        return self.select(Indices([(position, position + 1)])).ranges[0][0]

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Indices):
            return self.ranges == other.ranges
        return isinstance(other, list | tuple | range) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(self.ranges)

    def __repr__(self) -> str:
        spans = (str(start) if stop == start + 1 else f"{start}..{stop - 1}" for start, stop in self.ranges)
        return f"[{', '.join(spans)}]"
