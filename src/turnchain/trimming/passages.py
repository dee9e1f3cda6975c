"""Shares one budget between a conversation and retrieved passages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from turnchain.errors import ContextOverflowError, SettingError
from turnchain.trimming.counters import Count
from turnchain.trimming.protection import Protected
from turnchain.trimming.rule import Rule
from turnchain.trimming.search import largest
from turnchain.trimming.shrinking import BYTES_PER_TOKEN, shrink
from turnchain.trimming.trim import fit
from turnchain.trimming.window import Passage, Window

TEMPLATE = "Use these numbered passages to answer the question.\n\n{passages}\n\nQuestion: "
_SHORTEST_USEFUL = 80


def fit_passages(
    window: Window, found: Iterable[Any], budget: int, count: Count, rule: Rule, *, history_share: float, template: str
) -> Window:
    """Put passages, best first, before the current question. The lowest ranked go first; one may be shortened."""
    if "{passages}" not in template or not 0 <= history_share <= 1:
        raise SettingError("The template must hold {passages}, and history_share must be between 0 and 1.")
    if not window.source.tip.last_user:
        raise SettingError("Passages are placed before the current question, but the messages hold no question.")
    offered = [Passage(rank, _text(item), label=_label(item), source=item) for rank, item in enumerate(found)]
    bare = replace(window.edited(context=""), passages=())

    def grounded(base: Window, passages: Sequence[Passage]) -> Window:
        context = template.replace("{passages}", "\n\n".join(map(_numbered, passages))) if passages else ""
        return replace(base.edited(context=context), passages=tuple(passages))

    def fits(base: Window, passages: Sequence[Passage]) -> bool:
        whole = grounded(base, passages)
        return len(whole.context) <= budget * BYTES_PER_TOKEN and count(whole.history) <= budget

    base = shrink(bare, budget, count, rule)
    if not offered:
        base = fit(bare, budget, count, rule)
    elif base.edits != bare.edits or not fits(base, offered):
        # A fixed share, whatever this turn's passages need, keeps the cut and so the cache in place.
        try:
            base = fit(bare, int(budget * history_share), count, rule)
        except ContextOverflowError:
            only_fixed = base.edited(dropped=Protected(bare.source).fixed.complement(len(bare.source)))
            base = only_fixed.edited(summary=None, recalled=())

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
    return replace(result, tokens=count(result.history), rule=rule)


def _numbered(passage: Passage) -> str:
    """The label comes last, since a small model may take a heading for the answer."""
    return f"[{passage.number}] {passage.text}" + (f" (from {passage.label})" if passage.label else "")


def _text(item: Any) -> str:
    """Text, a LangChain document or a LlamaIndex node."""
    text = (
        item.get_content(metadata_mode="llm") if hasattr(item, "get_content") else getattr(item, "page_content", item)
    )
    if not isinstance(text, str):
        raise SettingError(f"A passage is text, a Document or a node, not {type(item).__name__}.")
    return text


def _label(item: Any) -> str:
    """A document's title or file name. A node's text already holds the metadata that a model may see."""
    metadata = getattr(item, "metadata", {}) if hasattr(item, "page_content") else {}
    label = metadata.get("title") or PureWindowsPath(str(metadata.get("source") or "")).name
    return " ".join(str(label).split())[:100]
