"""Undoes what stock engines do to a conversation on its way to the LLM."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from llama_index.core.base.llms.types import ChatMessage

from turnchain.errors import ContextOverflowError, LimitError
from turnchain.llamaindex.exchange import current
from turnchain.messages import origins
from turnchain.messages.history import History
from turnchain.model.model import Model
from turnchain.model.plan import FOLDED_SYSTEM, logprobs_option
from turnchain.trimming.passages import largest
from turnchain.trimming.window import Issued, Window

_log = logging.getLogger("turnchain")
_CONTEXT_VARIABLES = ("context_str", "context_msg")


class Formatted(list[ChatMessage]):
    """Messages that came out of a prompt template."""

    shortened = False


def call_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The Model's options for LlamaIndex's call arguments."""
    options = dict(kwargs)
    options["logprobs"] = logprobs_option(options.get("logprobs"), options.pop("top_logprobs", None))
    return options


def read(messages: Sequence[ChatMessage], options: dict[str, Any]) -> tuple[Window, dict[str, Any]]:
    """The conversation, and `options` with the engine's own system message taken out of it."""
    options = call_options(options)
    adjustments = ["shortened_context"] * getattr(messages, "shortened", False)
    if (exchange := current.get()) and exchange.name and _is_from_engine(messages):
        options = {"conversation": exchange.name, **options}
    opens_with_system = len(messages) > 1 and messages[0].role == "system" and not _is_issued(messages[0])
    if opens_with_system and (messages[1].role == "system" or _is_from_engine(messages)):
        options = {**options, "system_prompt": History.of(messages[0]).system}
        messages = messages[1:]
        adjustments += [FOLDED_SYSTEM] * (messages[0].role == "system")
    return Window.of(list(messages)), {**options, "adjustments": adjustments}


def _is_from_engine(messages: Sequence[ChatMessage]) -> bool:
    return isinstance(messages, Formatted) or any(map(_is_issued, messages))


def _is_issued(message: ChatMessage) -> bool:
    return isinstance(origins.recall(message), Issued)


def restore_history(formatted: list[ChatMessage], templates: Sequence[ChatMessage]) -> Formatted:
    """Put back the messages that a memory gave: formatting fills in any {query_str} that a user once typed."""
    restored, exchange = Formatted(formatted), current.get()
    # The engines put the history just before the question.
    if (
        exchange
        and exchange.given
        and list(templates[(place := slice(-len(exchange.given) - 1, -1))]) == exchange.given
    ):
        restored[place] = exchange.given
    return restored


def fit_context(
    model: Model, format: Callable[[dict[str, Any]], Formatted], variables: dict[str, Any], schema: Any
) -> Formatted:
    """Shorten retrieved text if it alone overflows: engines pack it by another tokenizer's count."""

    def fits(messages: Formatted) -> bool:
        window, options = read(messages, {"schema": schema})
        try:
            model.trim(window, **options)
        except (ContextOverflowError, LimitError):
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
