"""Hands a call's `thread_id` to the model as the conversation's name."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import RunnableConfig, ensure_config


def named(kwargs: dict[str, Any], config: RunnableConfig | None = None) -> dict[str, Any]:
    thread = ensure_config(config).get("configurable", {}).get("thread_id")
    return kwargs if thread is None else {"conversation": str(thread)} | kwargs


class ThreadedChatModel(BaseChatModel):
    """BaseChatModel keeps a call's own config from `_generate` and `_stream`, so each way in passes the name on."""

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        return super().invoke(input, config, **named(kwargs, config))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await super().ainvoke(input, config, **named(kwargs, config))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return super().stream(input, config, **named(kwargs, config))

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return super().astream(input, config, **named(kwargs, config))

    def stream_events(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().stream_events(input, config, **named(kwargs, config))

    def astream_events(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().astream_events(input, config, **named(kwargs, config))

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        """The key of LangChain's reply cache, which threads share."""
        kwargs.pop("conversation", None)
        return super()._get_llm_string(stop, **kwargs)
