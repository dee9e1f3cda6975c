"""Generate: a chat model as a step that gives a Reply, so that the question stays with its answer."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Unpack

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.pydantic import create_model_v2
from pydantic import BaseModel

from turnchain.errors import SettingError
from turnchain.langchain.chat_model import ChatLlamaCpp, unwrap, widened
from turnchain.langchain.outputs import read_logprobs
from turnchain.langchain.stopping import AsyncStoppable, Stop, Stoppable
from turnchain.langchain.value import ConversationValue
from turnchain.messages.history import History
from turnchain.messages.message import ToolCall
from turnchain.model.options import Options
from turnchain.model.reply import Chunk, Reply
from turnchain.trimming.window import Window


class ReplyChunk(Chunk):
    """LangChain adds a stream up before a step that needs the whole. These add up to the Reply."""

    _stop: Stop | None = None

    def cancel(self) -> None:
        """Stop the model, from any thread. The stream then ends with the partial reply, which Save stores."""
        if self._stop:
            self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stop": None}

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, ReplyChunk):
            return super().__add__(other)
        return other.reply or ReplyChunk(self.text + other.text)


class Generate(Runnable[Any, Reply]):
    """Answers its input with `llm`, and gives a Reply: the answer with its question, receipt and longer history."""

    def __init__(self, llm: Runnable[Any, Any], **options: Unpack[Options]) -> None:
        model, _ = unwrap(llm)
        if not isinstance(model, ChatLlamaCpp):
            raise SettingError(
                'Generate needs turnchain\'s ChatLlamaCpp. For another model, use Append("assistant", llm).'
            )
        self._llm, self._width = llm.bind(**options) if options else llm, model.core.settings.parallel

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Reply:
        def run(input: Any, run_manager: Any, config: RunnableConfig) -> Reply:
            value = _value(input)
            return _reply(value, self._llm.invoke(value, config, **kwargs))

        return self._call_with_config(run, input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Reply:
        async def run(input: Any, run_manager: Any, config: RunnableConfig) -> Reply:
            value = _value(input)
            return _reply(value, await self._llm.ainvoke(value, config, **kwargs))

        return await self._acall_with_config(run, input, config)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        stop = Stop()

        def run(inputs: Iterator[Any], run_manager: Any, config: RunnableConfig) -> Iterator[Any]:
            collected = _Collected(next(inputs), stop)
            try:
                yield from map(collected.add, self._llm.stream(collected.value, config, **kwargs))
            finally:
                stop()
            yield collected.end()

        return Stoppable(self._transform_stream_with_config(iter([input]), run, config), stop)

    def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        stop = Stop()

        async def once() -> AsyncIterator[Any]:
            yield input

        async def run(inputs: AsyncIterator[Any], run_manager: Any, config: RunnableConfig) -> AsyncIterator[Any]:
            collected = _Collected(await anext(inputs), stop)
            try:
                async for chunk in self._llm.astream(collected.value, config, **kwargs):
                    yield collected.add(chunk)
            finally:
                stop()
            yield collected.end()

        return AsyncStoppable(self._atransform_stream_with_config(once(), run, config), stop)

    def batch(self, inputs: list[Any], config: Any = None, **kwargs: Any) -> list[Reply]:
        return super().batch(inputs, widened(config, self._width), **kwargs)

    def get_output_schema(self, config: RunnableConfig | None = None) -> type[BaseModel]:
        fields = {"text": str, "thinking": str, "state": str, "tool_calls": list[Any], "receipt": dict[str, Any]}
        return create_model_v2("Reply", field_definitions={name: (kind, ...) for name, kind in fields.items()})


class _Collected:
    def __init__(self, input: Any, stop: Stop) -> None:
        self.value = ConversationValue(window=Window.of(input), stop=stop)
        self._parts: list[AIMessageChunk] = []

    def add(self, part: AIMessageChunk) -> ReplyChunk:
        self._parts.append(part)
        chunk = ReplyChunk(part.text)
        chunk.thinking, chunk._stop = _thinking(part), self.value.stop
        chunk.tool_calls = tuple(ToolCall(call["name"], call["args"], call["id"]) for call in part.tool_calls)
        return chunk

    def end(self) -> ReplyChunk:
        chunk, parts = ReplyChunk(), self._parts
        chunk.reply = _reply(self.value, add_ai_message_chunks(*parts) if len(parts) > 1 else parts[0])
        return chunk


def _value(input: Any) -> ConversationValue:
    return input if isinstance(input, ConversationValue) else ConversationValue(window=Window.of(input))


def _thinking(message: AIMessage) -> str:
    return str(message.additional_kwargs.get("reasoning_content", ""))


def _reply(value: ConversationValue, message: Any) -> Reply:
    if not isinstance(message, AIMessage) or "receipt" not in message.response_metadata:
        raise SettingError("Generate got no reply with a receipt. Give it the chat model, with no parser after it.")
    return Reply.of(
        value.window,
        History.of(message)[0],
        thinking=_thinking(message),
        parsed=message.additional_kwargs.get("parsed"),
        logprobs=read_logprobs(message),
    )
