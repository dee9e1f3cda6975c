"""Makes a window fit by taking away: old tool results are shortened first, and then whole turns are dropped."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from turnchain.errors import ContextOverflowError, LimitError
from turnchain.messages.indices import Indices, Shortening
from turnchain.trimming import shortening
from turnchain.trimming.counters import Count
from turnchain.trimming.cuts import TOKENS_PER_BYTE, Cutter
from turnchain.trimming.edits import Edits
from turnchain.trimming.protection import Protected, Unprotected
from turnchain.trimming.rule import Rule
from turnchain.trimming.search import largest
from turnchain.trimming.window import Window

# No token is longer than this, so text beyond it need not be counted.
BYTES_PER_TOKEN = 256


def shrink(window: Window, budget: int, count: Count, rule: Rule) -> Window:
    """What `window` has dropped stays dropped, and what it has inserted stays too."""
    return _Shrinking(window, budget, count, rule).result()


class _Shrinking:
    def __init__(self, window: Window, budget: int, count: Count, rule: Rule) -> None:
        self._window, self._source, self._budget, self._count, self._rule = window, window.source, budget, count, rule
        # Cutters work on the messages that are still shown.
        self._shown = window.source.without(window.dropped)
        self._protection = (Protected if rule.protect else Unprotected)(self._shown)
        self._step = rule.step if rule.drop == "oldest" else 0
        self._counted: dict[tuple[Indices, tuple[Shortening, ...]], int] = {}

    def result(self) -> Window:
        cutter, tip = self._cutter(self._without, "weight"), self._shown.tip
        has_results = bool(tip.length) and (tip.short_weight < tip.weight or tip.message.role == "tool")
        if self._rule.shorten and self._rule.protect and has_results and cutter.too_large(self._budget) is not None:
            return self._shortened()
        dropped = self._cut(cutter, self._budget)
        return self._finished(self._without(dropped), cutter.tokens_without(dropped), cutter, dropped)

    def _shortened(self) -> Window:
        cutter = self._cutter(self._with_stubs, "short_weight")
        if cutter.tokens(cutter.length) <= self._budget:
            dropped = self._held(cutter, self._cut(cutter, self._budget))
            edits = self._restored(self._with_stubs(dropped))
            return self._finished(edits, self._tokens(edits), cutter, dropped)
        # The latest results cannot fit whole. The earlier turns get half of the room, and the results the rest.
        cutter = self._cutter(lambda dropped: self._latest_cut_to(self._with_stubs(dropped), 0), "short_weight")
        least = min(cutter.tokens(cutter.length), self._budget)
        stubbed = self._with_stubs(self._cut(cutter, int(least + self._budget) // 2))
        longest = max(len(self._source[index].content) for index in shortening.latest_results(self._source))
        length = largest(
            min(longest, self._budget * BYTES_PER_TOKEN),
            lambda length: self._fits(self._latest_cut_to(stubbed, length)),
        )
        edits = self._latest_cut_to(stubbed, length)
        return replace(self._window, edits=edits, tokens=int(self._tokens(edits)), count=self._count, upcoming=None)

    def _cutter(self, edits_for: Callable[[Indices], Edits], weight: str) -> Cutter:
        def count(dropped: Indices) -> int:
            return self._count_with(edits_for(dropped))

        return Cutter(self._shown, count, attrgetter(weight), self._protection, newest=self._rule.drop == "newest")

    def _cut(self, cutter: Cutter, budget: int) -> Indices:
        dropped = cutter.best(budget, self._step)
        if cutter.tokens_without(dropped) > budget:
            raise self._overflow(cutter)
        return dropped

    def _held(self, cutter: Cutter, dropped: Indices) -> Indices:
        """A cut that a new result forced stays once that result is short. Else it would swing on every request."""
        if not (self._step and dropped):
            return dropped
        stubs = shortening.stubs(self._shown, dropped)
        length = shortening.heaviest_moment(self._shown, stubs, self._step * self._budget / TOKENS_PER_BYTE)
        if length == len(self._shown):
            return dropped
        then = _Shrinking(Window.of(self._shown[:length]), self._budget, self._count, self._rule)
        forced = then._cutter(then._with_stubs, "short_weight").best(self._budget, self._step)
        held = cutter.dropped(forced[-1] + 1) if forced else dropped
        keeps_enough = (1 - self._step) ** 2 * self._budget <= cutter.tokens_without(held) <= self._budget
        return held if len(held) > len(dropped) and keeps_enough else dropped

    def _finished(self, edits: Edits, tokens: float, cutter: Cutter, dropped: Indices) -> Window:
        def upcoming(turns: int) -> Indices | None:
            coming = cutter.upcoming(self._budget, self._step, dropped, turns)
            return coming and self._without(coming).dropped

        predicts = upcoming if self._step else None
        return replace(self._window, edits=edits, tokens=int(tokens), count=self._count, upcoming=predicts)

    def _without(self, dropped: Indices) -> Edits:
        """The window's edits, with more of the messages that it shows dropped."""
        before = self._window.dropped
        if before:
            dropped = before | before.complement(len(self._source)).select(dropped)
        shortened = tuple(cut for cut in self._window.edits.shortened if cut.position not in dropped)
        return replace(self._window.edits, dropped=dropped, shortened=shortened)

    def _with_stubs(self, dropped: Indices) -> Edits:
        edits = self._without(dropped)
        return replace(edits, shortened=shortening.stubs(self._source, edits.dropped))

    def _latest_cut_to(self, edits: Edits, length: int) -> Edits:
        cuts = shortening.to_length(self._source, shortening.latest_results(self._source), length)
        return replace(edits, shortened=edits.shortened + cuts)

    def _restored(self, edits: Edits) -> Edits:
        """Spare room goes back to the newest results. With a cache to keep, the first whole one changes rarely."""
        stubs = edits.shortened

        def with_whole(count: int) -> Edits:
            return replace(edits, shortened=stubs[: len(stubs) - count])

        most = largest(len(stubs), lambda count: self._fits(with_whole(count)))
        if not (self._step and most):
            return with_whole(most)
        recent = min(shortening.in_last_two_turns(self._source, stubs), most)
        full_enough = (1 - self._step) * self._budget
        fewest = bisect_left(range(recent), True, key=lambda count: self._tokens(with_whole(count)) >= full_enough)
        return with_whole(shortening.steadiest(self._source, stubs, fewest, most))

    def _count_with(self, edits: Edits) -> int:
        if (key := (edits.dropped, edits.shortened)) not in self._counted:
            self._counted[key] = self._count(edits.apply(self._source))
        return self._counted[key]

    def _tokens(self, edits: Edits) -> float:
        try:
            return self._count_with(edits)
        except LimitError:
            return math.inf

    def _fits(self, edits: Edits) -> bool:
        return self._tokens(edits) <= self._budget

    def _overflow(self, cutter: Cutter) -> Exception:
        total = cutter.tokens(cutter.length)
        if total == math.inf:
            return LimitError("The messages that must stay are too long even to count. Shorten or split them.")
        # Parts are added one at a time, since templates do not price messages on their own.
        parts: dict[str, int] = {}
        kept, so_far = Indices(), 0
        for name, indices in self._protection.parts.items():
            if (grown := kept | indices) != kept:
                kept, before, so_far = grown, so_far, int(cutter.tokens_of(grown))
                parts[name] = so_far - before
        listed = ", ".join(f"{name} {tokens}" for name, tokens in parts.items())
        return ContextOverflowError(
            f"What must stay takes {total} tokens, but the budget is {self._budget} ({listed}; the first includes the "
            "template's own text and any tools). Shorten one of these, or raise the budget.",
            parts,
        )
