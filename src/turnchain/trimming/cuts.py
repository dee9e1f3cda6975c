"""Finds where to cut, with few counts, none of them much larger than the window."""

import math
from bisect import bisect_left

from turnchain.errors import LimitError
from turnchain.messages.history import History
from turnchain.messages.indices import Indices
from turnchain.trimming.counters import Count
from turnchain.trimming.protection import Unprotected

_TOKENS_PER_BYTE = 0.25
# Grid lines stand a little closer than the step allows, so that a denser stretch of text still has one in reach.
_GRID_SHARE = 0.88
_GRID_BITS = 20


class Cutter:
    """Positions count messages from the end that is dropped: 0 keeps everything, and `len(history)` the least."""

    def __init__(self, history: History, count: Count, rule: Unprotected, *, newest: bool) -> None:
        self._history, self._count, self._rule, self._newest = history, count, rule, newest
        self._tip, self.length = history.tip, len(history)
        self._counted: dict[Indices, float] = {}

    def dropped(self, position: int) -> Indices:
        if self._newest:
            kept = (0, self._rule.cut_before(self.length - position))
        else:
            kept = (self._rule.cut_before(position), self.length)
        return (self._rule.fixed | Indices([kept])).complement(self.length)

    def tokens(self, position: int) -> float:
        return self.tokens_without(self.dropped(position))

    def tokens_without(self, dropped: Indices) -> float:
        """Infinite for a prompt too large to count."""
        if dropped not in self._counted:
            try:
                self._counted[dropped] = self._count(self._history.without(dropped))
            except LimitError:
                self._counted[dropped] = math.inf
        return self._counted[dropped]

    def _size(self, position: int) -> int:
        """The bytes that a cut at `position` keeps."""
        if self._newest:
            return self._tip.prefix(self.length - position).weight
        return self._tip.weight - self._tip.prefix(position).weight

    def _position(self, size: float) -> int:
        """The last position that keeps at least `size` bytes."""
        tip = self._tip
        if size >= tip.weight:
            return 0
        if self._newest:
            return self.length - tip.first(lambda link: link.weight >= size).length
        return max(tip.first(lambda link: link.weight > tip.weight - size).length - 1, 0)

    def too_large(self, budget: float) -> int | None:
        """A position whose window is over the budget, though not by much. None if everything fits."""
        size = 1.1 * max(budget, 1) / _TOKENS_PER_BYTE
        while (tokens := self.tokens(position := self._position(size))) <= budget:
            if not position:
                return None
            size = self._size(position) * min(1.1 * max(budget, 1) / max(tokens, 1), 8) + 1
        return position

    def fullest(self, budget: float, over: int) -> int:
        """The first position after `over` that fits, or the last one if none does."""
        guess = self._position(self._size(over) * budget / max(self.tokens(over), 1))
        low, high = over, min(max(guess, over + 1), self.length)
        reach = 1
        while high < self.length and self.tokens(high) > budget:
            low, high, reach = high, min(high + reach, self.length), reach * 2
        while high - reach > low and self.tokens(high - reach) <= budget:
            high, reach = high - reach, reach * 2
        low = max(low, high - reach)
        return bisect_left(range(high), True, lo=min(low + 1, high), key=lambda at: self.tokens(at) <= budget)

    def stable(self, budget: int, step: float, over: int, growth: float = 0) -> int | None:
        """The position on the coarsest grid line that leaves the window full enough, after `growth` more tokens.

        Lines stand at fixed byte offsets, about one step apart, with halves and quarters between as a fallback. Their
        spacing comes from the conversation's opening, which never changes, so every turn finds the same lines.
        """
        standing = self.tokens_without(self._rule.standing.complement(self.length))
        slack = step * (budget - standing)
        if slack <= 0:
            return None
        origin = self._tip.prefix(1 if self._history[0].role == "system" else 0).weight
        scale = 2**_GRID_BITS * self._opening_density(budget, standing, origin) / (_GRID_SHARE * slack)
        most, least = budget - growth, budget - growth - slack

        def line(position: int) -> int:
            return math.ceil(float((self._tip.prefix(position).weight - origin) * scale))

        # Lines far past `least` would only be counted and refused.
        smallest = 0.75 * self._size(over) * (least - standing) / max(self.tokens(over) - standing, 1)
        last = min(self._position(smallest) + 1, self.length)
        low, high = max(line(self._rule.cut_after(over)), 1), line(last) - 1
        while low <= high:
            coarsest = high & -(1 << ((low - 1) ^ high).bit_length() - 1)
            position = self._rule.cut_before(self._position(self._tip.weight - origin - coarsest / scale))
            tokens = self.tokens(position)
            if tokens > most:
                low = max(line(self._rule.cut_after(position)), coarsest + 1)
            elif tokens < least:
                high = min(line(position), coarsest) - 1
            else:
                return position
        return None

    def _opening_density(self, budget: int, standing: float, origin: int) -> float:
        """Tokens per byte in the first turns that are not protected."""
        ranges = self._rule.standing.ranges
        start = self._tip.prefix(ranges[0][1] if ranges and ranges[0][0] == 0 else 0)
        inside = self._position(self._tip.weight - max(start.weight, origin) - 1.5 * budget)
        end = self._tip.prefix(self._rule.cut_after(inside))
        sample = self._rule.standing | Indices([(0, end.length)])
        tokens = self.tokens_without(sample.complement(self.length)) - standing
        return tokens / (end.weight - start.weight) if 0 < tokens < math.inf else _TOKENS_PER_BYTE

    def upcoming(self, budget: int, step: float, current: Indices) -> Indices | None:
        """What the next cut will drop, if it comes within three turns like the latest ones."""
        tokens, kept = self.tokens_without(current), self._history.without(current)
        turn = tokens / max(sum(message.role == "user" or bool(message.tool_calls) for message in kept), 1)
        for growth in (turn, 2 * turn, 3 * turn):
            over = self.too_large(budget - growth)
            position = None if over is None else self.stable(budget, step, over, growth)
            if position is not None and len(dropped := self.dropped(position)) > len(current):
                return dropped
        return None
