"""trim: the largest or the most stable window that fits a budget."""

from collections.abc import Sequence
from dataclasses import replace

from turnchain.errors import ContextOverflowError, SettingError
from turnchain.messages.kinds import Messages, Tool
from turnchain.trimming import counters, summarising, writers
from turnchain.trimming.counters import Count, Counter
from turnchain.trimming.recall.choosing import with_recalled
from turnchain.trimming.rule import Drop, Recall, Rule, Summary, read_rule
from turnchain.trimming.search import largest
from turnchain.trimming.shrinking import shrink
from turnchain.trimming.summary import WrittenSummary
from turnchain.trimming.window import Window

# In a small budget, recall and summary are scaled down so that the latest turns keep the rest.
_MOST_SET_ASIDE = 2 / 3


def trim(
    messages: Messages,
    max_tokens: int = 4096,
    *,
    counter: Counter | None = None,
    drop: Drop = "oldest",
    protect: bool = True,
    step: float | None = None,
    tools: Sequence[Tool] | None = None,
    shorten: bool = True,
    recall: int | Recall | None = None,
    summary: int | Summary | None = None,
) -> Window:
    """Shorten bulky tool results, and then drop whole messages, until the rest fits `max_tokens`.

    `counter` is a Model, a tiktoken encoding's name, or a function from a History to its tokens. `step` is the largest
    share of the budget that may be given up so that the cut moves rarely. `recall` and `summary` set tokens aside for
    dropped turns that bear on the question, and for a summary of them all.
    """
    window = Window.of(messages)
    count, model = counters.resolve(counter, tools)
    rule = read_rule(
        window.rule, model, drop=drop, protect=protect, step=step, shorten=shorten, recall=recall, summary=summary
    )
    return fit(window, max_tokens, count, rule)


def fit(window: Window, budget: int, count: Count, rule: Rule) -> Window:
    """Trim what `window` still shows. The result's positions index the same source."""
    if type(budget) is not int or budget < 0:
        raise SettingError(f"max_tokens must be a whole number, 0 or more, not {budget!r}.")
    earlier_summary = window.summary
    window = replace(window, edits=replace(window.edits, summary=None, recalled=()), rule=rule)
    for_recall, for_summary = set_aside(rule, budget)
    try:
        window = shrink(window, budget - for_recall - for_summary, count, rule)
    except ContextOverflowError:
        if not (for_recall or for_summary):
            raise
        # What must stay comes first, and the two make do with what it leaves.
        window = shrink(window, budget, count, rule)
    if window.dropped and rule.summary:
        writer = writers.resolve(rule.summary.writer, window.source, count, budget)
        tokens = rule.summary.tokens
        summary, is_current = summarising.covering(window.source, window.dropped, earlier_summary, tokens, writer)
        adjustments = [one for one in window.adjustments if one != summarising.FAILED]
        adjustments += [] if is_current else [summarising.FAILED]
        limit = min((window.tokens or 0) + for_summary, budget)
        window = replace(window, adjustments=tuple(adjustments))
        window = _with_summary(window, summary, limit, count) if summary else window
    if window.dropped and rule.recall:
        window = with_recalled(window, min((window.tokens or 0) + for_recall, budget), count, rule.recall.embedder)
    return window


def set_aside(rule: Rule, budget: int) -> tuple[int, int]:
    """The tokens for recall, and for the summary."""
    recall, summary = rule.recall.tokens if rule.recall else 0, rule.summary.tokens if rule.summary else 0
    scale = min(_MOST_SET_ASIDE * budget / max(recall + summary, 1), 1)
    return int(recall * scale), int(summary * scale)


def _with_summary(window: Window, summary: WrittenSummary, limit: int, count: Count) -> Window:
    """A hosted model may write more than it was asked to, so the text is cut to `limit`."""

    def showing(length: int) -> Window:
        shown = window.edited(summary=replace(summary, text=summary.text[:length]))
        return replace(shown, tokens=count(shown.history))

    if ((whole := showing(len(summary.text))).tokens or 0) <= limit:
        return whole
    length = largest(len(summary.text), lambda length: (showing(length).tokens or 0) <= limit)
    return showing(length) if length else window
