"""Trimming for create_agent."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from langchain_core.runnables import Runnable

from turnchain.errors import MissingExtraError
from turnchain.langchain.calls import Call
from turnchain.langchain.chat_model import ChatLlamaCpp
from turnchain.langchain.steps import Trim
from turnchain.messages.export import langchain_metadata
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.trimming.counters import Counter
from turnchain.trimming.rule import Drop, Remembering
from turnchain.trimming.window import Window

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest
except ModuleNotFoundError as error:
    raise MissingExtraError("TrimMiddleware needs LangChain's agents. Run: pip install langchain") from error

_MOST_REMEMBERED = 16


class TrimOptions(Remembering, total=False):
    """The keywords of Trim, less `tools`, which are the agent's."""

    max_tokens: int | None
    reserve: int | None
    counter: Counter | None
    drop: Drop
    protect: bool
    step: float | None
    shorten: bool


class TrimMiddleware(AgentMiddleware[Any, Any]):
    """Trims each model call, tool schemas counted, and leaves the agent's state whole. Takes the keywords of Trim."""

    def __init__(self, llm: Runnable[Any, Any] | None = None, **options: Unpack[TrimOptions]) -> None:
        super().__init__()
        self._llm, self._options = llm, options
        self._recent: list[History] = []

    def _history(self, request: ModelRequest[Any]) -> History:
        """An agent gives its whole state on every call. It is read anew, in case it was edited, but hashed once."""
        history = History.raw(_messages(request))
        others = [earlier for earlier in self._recent if not history.tip.take_over_hashing(earlier.tip)]
        self._recent = [*others, history][-_MOST_REMEMBERED:]
        return history

    def _window(self, request: ModelRequest[Any]) -> Window:
        # A structured response is bound after this point, as a schema or as one more tool.
        schema: dict[str, Any] = getattr(request.response_format, "to_model_kwargs", dict)()
        llm = (self._llm or request.model).bind(**schema | request.model_settings)
        tools = [*request.tools, *(spec.schema for spec in getattr(request.response_format, "schema_specs", ()))]
        return Trim(llm, tools=tools, **self._options).invoke(self._history(request)).window

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        window = self._window(request)
        return _keeping_summary(handler(_showing(request, window)), window)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        window = await asyncio.to_thread(self._window, request)
        return _keeping_summary(await handler(_showing(request, window)), window)


def _messages(request: ModelRequest[Any]) -> list[Any]:
    return [request.system_message, *request.messages] if request.system_message else list(request.messages)


def _showing(request: ModelRequest[Any], window: Window) -> ModelRequest[Any]:
    """The agent's own message objects, or copies where the text differs, so that a hosted model loses no field."""
    messages, kept = _messages(request), []
    for index, shown in zip(window.dropped.complement(len(messages)), window.history, strict=True):
        is_edited = shown.content != window.source[index].content
        kept.append(_with_text(messages[index], shown.content) if is_edited else messages[index])
    has_system = bool(request.system_message) and 0 not in window.dropped
    model = request.model.for_call(Call(window, kept)) if isinstance(request.model, ChatLlamaCpp) else request.model
    return request.override(model=model, system_message=kept[0] if has_system else None, messages=kept[has_system:])


def _with_text(message: Any, text: str) -> Any:
    blocks = [] if isinstance(message.content, str) else message.content
    others = [block for block in blocks if not isinstance(block, str) and block.get("type") != "text"]
    return message.model_copy(update={"content": [*others, {"type": "text", "text": text}] if others else text})


def _keeping_summary(response: Any, window: Window) -> Any:
    """Our model's answers hold the summary already. A hosted model's get it here, and so the agent's state does."""
    for message in response.result:
        if window.summary and message.type == "ai" and "receipt" not in message.response_metadata:
            message.response_metadata.update(langchain_metadata(window.summary.keep_on(Message("assistant"))))
    return response
