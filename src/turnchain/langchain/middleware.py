"""Trimming for create_agent."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from turnchain.errors import MissingExtraError
from turnchain.langchain.calls import Call
from turnchain.langchain.chat_model import ChatLlamaCpp
from turnchain.langchain.steps import Trim

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest
except ModuleNotFoundError as error:
    raise MissingExtraError("TrimMiddleware needs LangChain's agents. Run: pip install langchain") from error


class TrimMiddleware(AgentMiddleware[Any, Any]):
    """Trims each model call, tool schemas counted, and leaves the agent's state whole. Takes the keywords of Trim."""

    def __init__(self, llm: Any = None, **options: Any) -> None:
        super().__init__()
        self._llm, self._options = llm, options

    def _trimmed(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        system = [request.system_message] if request.system_message else []
        messages = [*system, *request.messages]
        # A structured response is bound after this point, as a schema or as one more tool.
        schema: dict[str, Any] = getattr(request.response_format, "to_model_kwargs", dict)()
        llm = (self._llm or request.model).bind(**schema | request.model_settings)
        tools = [*request.tools, *(spec.schema for spec in getattr(request.response_format, "schema_specs", ()))]
        window = Trim(llm, tools=tools, **self._options).invoke(messages).window
        kept: list[Any] = [messages[index] for index in window.dropped.complement(len(messages))]
        has_system = bool(system) and 0 not in window.dropped
        model = request.model.for_call(Call(window, kept)) if isinstance(request.model, ChatLlamaCpp) else request.model
        return request.override(model=model, system_message=kept[0] if has_system else None, messages=kept[has_system:])

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._trimmed(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(await asyncio.to_thread(self._trimmed, request))
