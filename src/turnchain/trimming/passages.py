"""Shares one budget between a conversation and retrieved passages."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from turnchain.errors import ContextOverflowError, SettingError
from turnchain.trimming.counters import Count
from turnchain.trimming.protection import Protected
from turnchain.trimming.trim import fit
from turnchain.trimming.window import Passage, Window, wrap_question

TEMPLATE = "Use these passages to answer the question.\n\n{passages}\n\nQuestion: "
_SHORTEST_USEFUL = 80
# No token is longer than this, so text beyond it need not be counted.
_BYTES_PER_TOKEN = 256


def fit_passages(
    window: Window, found: Iterable[Any], budget: int, count: Count, *, history_share: float, template: str
) -> Window:
    """Put passages, best first, before the current question. The lowest ranked go first; one may be shortened."""
    if "{passages}" not in template or not 0 <= history_share <= 1:
        raise SettingError("The template must hold {passages}, and history_share must be between 0 and 1.")
    if not window.source.tip.last_user:
        raise SettingError("Passages are placed before the current question, but the messages hold no question.")
    offered = [Passage(rank, _text(item), source=item) for rank, item in enumerate(found)]
    bare = replace(window, context="", passages=())

    def grounded(base: Window, passages: Sequence[Passage]) -> Window:
        context = template.replace("{passages}", "\n\n".join(passage.text for passage in passages)) if passages else ""
        return replace(base, context=context, passages=tuple(passages))

    def fits(base: Window, passages: Sequence[Passage]) -> bool:
        context = grounded(base, passages).context
        return len(context) <= budget * _BYTES_PER_TOKEN and count(wrap_question(base.history, context)) <= budget

    base = fit(bare, budget, count)
    if not fits(base, offered) or (offered and base.dropped != bare.dropped):
        # A fixed share, whatever this turn's passages need, keeps the cut and so the cache in place.
        try:
            base = fit(bare, int(budget * history_share), count)
        except ContextOverflowError:
            base = fit(
                bare, count(bare.history.without(Protected(bare.history).fixed.complement(len(bare.history)))), count
            )

    whole = largest(len(offered), lambda number: fits(base, offered[:number]))
    kept = offered[:whole]
    if whole < len(offered):
        text = offered[whole].text

        def cut(length: int) -> list[Passage]:
            return [*kept, replace(offered[whole], text=text[:length], shortened=True)]

        length = largest(len(text), lambda length: fits(base, cut(length)))
        if length >= (_SHORTEST_USEFUL if kept else 1):
            kept = cut(length)
    result = grounded(base, kept)
    return replace(result, tokens=count(result.history))


def largest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `limit` that fits, or 0. Probes grow from below, so cost follows the answer."""
    low, high = 0, 1
    while high <= limit and fits(high):
        low, high = high, high * 4
    return bisect_right(range(min(high, limit + 1)), False, lo=low + 1, key=lambda number: not fits(number)) - 1


def _text(item: Any) -> str:
    """Text, a LangChain document or a LlamaIndex node."""
    text = (
        item.get_content(metadata_mode="llm") if hasattr(item, "get_content") else getattr(item, "page_content", item)
    )
    if not isinstance(text, str):
        raise SettingError(f"A passage is text, a Document or a node, not {type(item).__name__}.")
    return text
