"""Undoes what stock engines do to a conversation on its way to the LLM."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llama_index.core.base.llms.types import ChatMessage

from turnchain.errors import ContextOverflowError, LimitError
from turnchain.llamaindex.links import Turn, ambient, link_of
from turnchain.messages.history import History
from turnchain.model.model import Model
from turnchain.model.options import logprobs_option, merged
from turnchain.trimming.search import largest
from turnchain.trimming.window import FOLDED_SYSTEM, Window

_log = logging.getLogger("turnchain")
_CONTEXT_VARIABLES = ("context_str", "context_msg")


class Formatted(list[ChatMessage]):
    """Messages that came out of a prompt template."""

    shortened = False
    turn: Turn | None = None


def call_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The Model's options for LlamaIndex's call arguments."""
    options = dict(kwargs)
    options["logprobs"] = logprobs_option(options.get("logprobs"), options.pop("top_logprobs", None))
    return options


@dataclass(frozen=True)
class Call:
    window: Window
    options: dict[str, Any]
    turn: Turn | None = None

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Tells the turn that a model is answering it, and if that fails."""
        if not (turn := self.turn):
            yield
            return
        turn.awaits_answer, turn.has_failed = True, False
        source = self.window.source
        if turn.question is None and source.last_question and source.tip.last_user > len(turn.base):
            turn.announced = source.last_question.content
        try:
            yield
        except Exception, asyncio.CancelledError, KeyboardInterrupt:
            turn.fail()
            raise


def read(messages: Sequence[ChatMessage], options: dict[str, Any]) -> Call:
    """The conversation, and `options` with the engine's own system message taken out of it."""
    options, links = call_options(options), list(map(link_of, messages))
    start = next((index for index, link in enumerate(links) if link.window), None)
    turn = getattr(messages, "turn", None) if start is None else links[start].turn
    if turn and turn.name:
        options = {"conversation": turn.name, **options}
    adjustments = ["shortened_context"] * getattr(messages, "shortened", False)
    seen, skipped = History.raw(list(messages)), 0
    is_from_engine = start is not None or isinstance(messages, Formatted)
    if len(seen) > 1 and seen[0].role == "system" and start != 0 and (seen[1].role == "system" or is_from_engine):
        options, seen, skipped = merged(options, {"system_prompt": seen[0].content}), seen[1:], 1
        adjustments += [FOLDED_SYSTEM] * (seen[0].role == "system")
    issued = None if start is None else links[start].window
    window = (issued and issued.around(seen, (start or 0) - skipped)) or Window(seen)
    return Call(replace(window, adjustments=(*window.adjustments, *adjustments)), options, turn)


def from_template(
    formatted: list[ChatMessage], templates: Sequence[ChatMessage], variables: Iterable[Any]
) -> Formatted:
    """Put back the messages that a memory gave: formatting fills in any {query_str} that a user once typed."""
    restored = Formatted(formatted)
    for place, template in enumerate(templates, len(formatted) - len(templates)):
        if link_of(template).window:
            restored[place] = template
    # A first turn has no messages to carry its link, and neither has a query engine's prompt.
    if (turn := ambient.get()) and turn.is_asked_by(variables):
        restored.turn = turn
    return restored


def fit_context(
    model: Model, format: Callable[[dict[str, Any]], Formatted], variables: dict[str, Any], schema: Any
) -> Formatted:
    """Shorten retrieved text if it alone overflows: engines pack it by another tokenizer's count."""

    def fits(messages: Formatted) -> bool:
        call = read(messages, {"schema": schema})
        try:
            model.trim(call.window, **call.options)
        except ContextOverflowError, LimitError:
            return False
        return True

    messages = format(variables)
    name = next((name for name in _CONTEXT_VARIABLES if isinstance(variables.get(name), str)), None)
    if name is None or model.context_limit is None or fits(messages):
        return messages
    text = variables[name]
    length = largest(len(text), lambda length: fits(format({**variables, name: text[:length]})))
    _log.warning("Shortened the retrieved text from %d to %d characters to fit the window.", len(text), length)
    messages = format({**variables, name: text[:length]})
    messages.shortened = True
    return messages
