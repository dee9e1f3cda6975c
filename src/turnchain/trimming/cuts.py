"""Finds where to cut, with few counts, none of them much larger than the window.

A count renders a whole prompt, so it is dear. The running byte totals of a history cost nothing, and tell roughly
where to count.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

from turnchain.errors import LimitError
from turnchain.messages.chain import Link
from turnchain.messages.history import History
from turnchain.messages.indices import Indices
from turnchain.trimming.protection import Unprotected

TOKENS_PER_BYTE = 0.25
# Grid lines stand a little closer than the step allows, so that a denser stretch of text still has one in reach.
_GRID_SHARE = 0.88
_FINEST_LINES_PER_STEP = 2**20
# However much is pinned, the latest turns keep this share of the rest.
_LEAST_RECENT_SHARE = 0.1


def roundest_between(low: int, high: int) -> int:
    """The number from `low` to `high` that the highest power of two divides. From 9 to 15 it is 12."""
    highest_changing_bit = ((low - 1) ^ high).bit_length() - 1
    return high >> highest_changing_bit << highest_changing_bit


class Cutter:
    """Positions count messages from the end that is dropped: 0 keeps everything, and `len(history)` the least.

    `count` gives the prompt's tokens without some messages, and `weight` a history's rough bytes in that prompt.
    """

    def __init__(
        self,
        history: History,
        count: Callable[[Indices], int],
        weight: Callable[[Link], int],
        rule: Unprotected,
        *,
        newest: bool,
    ) -> None:
        self._history, self._count, self._weight, self._rule, self._newest = history, count, weight, rule, newest
        self._tip, self.length, self._total = history.tip, len(history), weight(history.tip)
        self._counted: dict[Indices, float] = {}

    def dropped(self, position: int) -> Indices:
        if self._newest:
            kept = (0, self._rule.cut_before(self.length - position))
        else:
            kept = (self._rule.cut_before(position), self.length)
        return (self._rule.fixed | Indices([kept])).complement(self.length)

    def tokens(self, position: int) -> float:
        return self.tokens_without(self.dropped(position))

    def tokens_of(self, kept: Indices) -> float:
        return self.tokens_without(kept.complement(self.length))

    def tokens_without(self, dropped: Indices) -> float:
        """Infinite for a prompt too large to count."""
        if dropped not in self._counted:
            try:
                self._counted[dropped] = self._count(dropped)
            except LimitError:
                self._counted[dropped] = math.inf
        return self._counted[dropped]

    def best(self, budget: int, step: float) -> Indices:
        """What to drop. If nothing fits, all that may go."""
        if (over := self.too_large(budget)) is None:
            return Indices()
        position = self.stable(budget, step, over) if step else None
        return self.dropped(self.fullest(budget, over) if position is None else position)

    def _bytes_before(self, index: int) -> int:
        return self._weight(self._tip.prefix(index))

    def _size(self, position: int) -> int:
        """The bytes that a cut at `position` keeps."""
        if self._newest:
            return self._bytes_before(self.length - position)
        return self._total - self._bytes_before(position)

    def _position(self, size: float) -> int:
        """The last position that keeps at least `size` bytes."""
        if size >= self._total:
            return 0
        if self._newest:
            return self.length - self._tip.first(lambda link: self._weight(link) >= size).length
        return max(self._tip.first(lambda link: self._weight(link) > self._total - size).length - 1, 0)

    def too_large(self, budget: float) -> int | None:
        """A position whose window is over the budget, though not by much. None if everything fits."""
        aim = 1.1 * max(budget, 1)
        size = aim / TOKENS_PER_BYTE
        while (tokens := self.tokens(position := self._position(size))) <= budget:
            if not position:
                return None
            size = self._size(position) * min(aim / max(tokens, 1), 8) + 1
        return position

    def fullest(self, budget: float, over: int) -> int:
        """The first position after `over` that fits, or the last one if none does."""
        guess = self._position(self._size(over) * budget / max(self.tokens(over), 1))
        low, high = over, min(max(guess, over + 1), self.length)
        # Ever longer strides from the guess, forwards and then backwards, close in on the place.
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
        opening = self._rule.opening
        opening_tokens, standing = self.tokens_of(opening), self.tokens_of(self._rule.standing)
        slack = step * (budget - opening_tokens)
        if slack <= 0:
            return None
        most = budget - growth
        least = max(most - slack, standing + min(_LEAST_RECENT_SHARE, 1 - step) * (most - standing))
        origin = self._bytes_before(1 if self._history[0].role == "system" else 0)
        lines_per_byte = _FINEST_LINES_PER_STEP * self._opening_density(budget) / (_GRID_SHARE * slack)

        def line(position: int) -> int:
            return math.ceil(float((self._bytes_before(position) - origin) * lines_per_byte))

        # Lines far past `least` would only be counted and refused. Bytes tell where those begin, except that a new
        # tool result may weigh as a stub while it is shown whole, so that takes a count.
        fixed = self.tokens(self.length) if self._tip.message.role == "tool" else standing
        share = (least - fixed) / max(self.tokens(over) - fixed, 1) if fixed < math.inf else 0
        last = min(self._position(0.75 * share * self._size(over)) + 1, self.length)
        low, high = max(line(self._rule.cut_after(over)), 1), line(last) - 1
        while low <= high:
            coarsest = roundest_between(low, high)
            position = self._rule.cut_before(self._position(self._total - origin - coarsest / lines_per_byte))
            tokens = self.tokens(position)
            if tokens > most:
                low = max(line(self._rule.cut_after(position)), coarsest + 1)
            elif tokens < least:
                high = min(line(position), coarsest) - 1
            else:
                return position
        return None

    def _opening_density(self, budget: int) -> float:
        """Tokens per byte in the first turns after the system prompt and its examples."""
        opening = self._rule.opening
        start = self._bytes_before(len(opening))
        end = self._rule.cut_after(self._position(self._total - start - 1.5 * budget))
        tokens = self.tokens_of(Indices([(0, end)])) - self.tokens_of(opening)
        return tokens / (self._bytes_before(end) - start) if 0 < tokens < math.inf else TOKENS_PER_BYTE

    def upcoming(self, budget: int, step: float, current: Indices, turns: int) -> Indices | None:
        """What the next cut will drop, if it comes within so many turns like the latest ones."""
        tokens, kept = self.tokens_without(current), self._history.without(current)
        turn = tokens / max(sum(message.role == "user" or bool(message.tool_calls) for message in kept), 1)
        for growth in (turn * ahead for ahead in range(1, turns + 1)):
            over = self.too_large(budget - growth)
            position = None if over is None else self.stable(budget, step, over, growth)
            if position is not None and len(dropped := self.dropped(position)) > len(current):
                return dropped
        return None
