"""trim: the largest or the most stable window that fits a budget."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from turnchain.errors import ContextOverflowError, LimitError, SettingError
from turnchain.messages.history import History
from turnchain.messages.indices import Indices
from turnchain.trimming import counters
from turnchain.trimming.counters import Count
from turnchain.trimming.cuts import Cutter
from turnchain.trimming.protection import Protected, Unprotected
from turnchain.trimming.window import Window, wrap_question

CACHE_STEP = 0.45
Drop = Literal["oldest", "newest"]


def trim(
    messages: Any,
    max_tokens: int = 4096,
    *,
    counter: Any = None,
    drop: Drop = "oldest",
    protect: bool = True,
    step: float | None = None,
    tools: Sequence[Any] | None = None,
) -> Window:
    """Drop whole messages until the rest fits `max_tokens`.

    `counter` is a Model, a tiktoken encoding's name, or a function from a History to its tokens. `step` is the largest
    share of the budget that may be given up so that the cut moves rarely.
    """
    window = Window.of(messages)
    count, has_cache = counters.resolve(counter, tools)
    step = CACHE_STEP * has_cache if step is None else step
    return fit(window, max_tokens, count, drop=drop, protect=protect, step=step)


def fit(
    window: Window, budget: int, count: Count, *, drop: Drop = "oldest", protect: bool = True, step: float = CACHE_STEP
) -> Window:
    """Trim what `window` still shows. The result's `dropped` indexes the same source."""
    if type(budget) is not int or budget < 0:
        raise SettingError(f"max_tokens must be a whole number, 0 or more, not {budget!r}.")
    if drop not in ("oldest", "newest"):
        raise SettingError(f'drop must be "oldest" or "newest", not {drop!r}.')
    if not isinstance(step, int | float) or not 0 <= step < 1:
        raise SettingError(f"step is a share of the budget, from 0 up to but not including 1, not {step!r}.")

    history = wrap_question(window.source.without(window.dropped), window.context)
    rule = (Protected if protect else Unprotected)(history)
    cutter = Cutter(history, count, rule, newest=drop == "newest")
    step = step if drop == "oldest" else 0
    position: int | None = 0
    if (over := cutter.too_large(budget)) is not None:
        position = cutter.stable(budget, step, over) if step else None
        if position is None:
            position = cutter.fullest(budget, over)
    dropped = cutter.dropped(position or 0)
    if (tokens := cutter.tokens_without(dropped)) > budget:
        raise _overflow(history, cutter, rule, budget)

    def in_source(indices: Indices | None) -> Indices | None:
        return indices and window.dropped | window.dropped.complement(len(window.source)).select(indices)

    upcoming = (lambda: in_source(cutter.upcoming(budget, step, dropped))) if step else None
    return replace(
        window, dropped=in_source(dropped) or window.dropped, tokens=int(tokens), count=count, upcoming=upcoming
    )


def _overflow(history: History, cutter: Cutter, rule: Unprotected, budget: int) -> Exception:
    total = cutter.tokens(len(history))
    if total == math.inf:
        return LimitError("The messages that must stay are too long even to count. Shorten or split them.")
    # Parts are added one at a time, since templates do not price messages on their own.
    parts: dict[str, int] = {}
    kept, so_far = Indices(), 0
    for name, indices in rule.parts.items():
        if (grown := kept | indices) != kept:
            kept, before, so_far = grown, so_far, int(cutter.tokens_without(grown.complement(len(history))))
            parts[name] = so_far - before
    listed = ", ".join(f"{name} {tokens}" for name, tokens in parts.items())
    return ContextOverflowError(
        f"What must stay takes {total} tokens, but the budget is {budget} ({listed}; the first includes the template's "
        "own text and any tools). Shorten one of these, or raise the budget.",
        parts,
    )
