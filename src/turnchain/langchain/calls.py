"""Hands the model what LangChain drops on the way to it: a call's `thread_id`, its window, and a way to stop it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from pydantic import PrivateAttr

from turnchain.langchain.stopping import AsyncStoppable, Stop, Stoppable
from turnchain.langchain.value import ConversationValue
from turnchain.messages import canonical
from turnchain.messages.history import History
from turnchain.trimming.window import Window


def named(kwargs: dict[str, Any], config: RunnableConfig | None = None) -> dict[str, Any]:
    thread = ensure_config(config).get("configurable", {}).get("thread_id")
    return kwargs if thread is None else {"conversation": str(thread)} | kwargs


@dataclass(frozen=True)
class Call:
    window: Window | None = None
    shown: list[BaseMessage] | None = None
    """The messages that stand for `window`."""
    stop: Stop | None = None

    def window_for(self, messages: list[BaseMessage]) -> Window:
        """The call's window, unless middleware has changed its messages on the way."""
        if self.window and messages == self.shown:
            return self.window
        seen = History.raw(messages)
        return (self.window and self.window.around(seen, 0)) or Window(seen)


class CallAwareChatModel(BaseChatModel):
    """BaseChatModel gives `_generate` and `_stream` bare messages, so each call runs on a copy that holds the rest."""

    _call: Call = PrivateAttr(default_factory=Call)

    def for_call(self, call: Call) -> Self:
        copy = self.model_copy()
        copy._call = call
        return copy

    def _entered(self, input: LanguageModelInput, stop: Stop | None = None) -> tuple[Any, LanguageModelInput]:
        """BaseChatModel's own methods, bound for this call, and their input."""
        model = self
        if isinstance(input, ConversationValue):
            window, stop, input = input.window, stop or input.stop, (shown := input.to_messages())
            model = self.for_call(Call(window, shown, stop))
        elif stop:
            model = self.for_call(Call(self._call.window, self._call.shown, stop))
        return super(CallAwareChatModel, model), input

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        base, input = self._entered(input)
        message: AIMessage = base.invoke(input, config, **named(kwargs, config))
        return message

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        base, input = self._entered(input)
        message: AIMessage = await base.ainvoke(input, config, **named(kwargs, config))
        return message

    def stream(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        base, input = self._entered(input, stop := _stop_of(input))
        return Stoppable(base.stream(input, config, **named(kwargs, config)), stop)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        base, input = self._entered(input, stop := _stop_of(input))
        return AsyncStoppable(base.astream(input, config, **named(kwargs, config)), stop)

    def stream_events(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        base, input = self._entered(input)
        return base.stream_events(input, config, **named(kwargs, config))

    def astream_events(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        base, input = self._entered(input)
        return base.astream_events(input, config, **named(kwargs, config))

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        """The key of LangChain's reply cache. Threads share it, but a receipt also names what was trimmed away."""
        kwargs.pop("conversation", None)
        if window := self._call.window:
            kwargs["window"] = canonical.digest([window.source.sha256, window.edits.to_key()])
        return super()._get_llm_string(stop, **kwargs)


def _stop_of(input: LanguageModelInput) -> Stop:
    return (input.stop if isinstance(input, ConversationValue) else None) or Stop()
