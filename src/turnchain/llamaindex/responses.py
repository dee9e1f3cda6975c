"""Replies as LlamaIndex responses."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    LogProb,
    MessageRole,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.program.utils import create_flexible_model
from pydantic_core import from_json

from turnchain.llamaindex.links import Link, LinkedMessage, Turn
from turnchain.messages.message import ToolCall
from turnchain.model.reply import Chunk, Reply
from turnchain.model.streams import AsyncStream, Stream
from turnchain.prompt.request import Logprob


def _blocks(text: str, thinking: str, calls: tuple[ToolCall, ...]) -> list[Any]:
    blocks: list[Any] = [ThinkingBlock(content=thinking)] if thinking else []
    blocks.append(TextBlock(text=text))
    blocks += [ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments) for call in calls]
    return blocks


def whole(reply: Reply, turn: Turn | None = None, delta: str | None = None) -> ChatResponse:
    blocks, receipt = _blocks(reply.text, reply.thinking, reply.tool_calls), reply.receipt
    message = LinkedMessage(role=MessageRole.ASSISTANT, blocks=blocks, turnchain=reply.message.marks())
    message._link = Link(turn, reply=reply)
    if turn:
        turn.replies.append(reply)
    usage = {"prompt_tokens": receipt.input_tokens, "completion_tokens": receipt.output_tokens}
    facts: dict[str, Any] = {"receipt": receipt.to_dict(), "state": reply.state}
    if reply.invalid_calls:
        facts["invalid_tool_calls"] = [asdict(call) for call in reply.invalid_calls]
    return ChatResponse(
        message=message,
        delta=delta,
        logprobs=None if reply.logprobs is None else list(map(_logprobs, reply.logprobs)),
        raw={**facts, "usage": usage},
        additional_kwargs=facts | usage,
    )


def _logprobs(written: Logprob) -> list[LogProb]:
    """The token that was written, and then the likeliest others."""
    others = [other for other in written.top if other.bytes != written.bytes]
    return [LogProb(token=one.token, logprob=one.logprob, bytes=list(one.bytes)) for one in (written, *others)]


class Accumulator:
    """LlamaIndex streams the whole message so far with each delta."""

    def __init__(self, turn: Turn | None, stream: Stream | AsyncStream) -> None:
        self._turn = turn
        if turn:
            turn.stream = stream
        self._text = self._thinking = ""
        self._calls: tuple[ToolCall, ...] = ()

    def __call__(self, chunk: Chunk) -> ChatResponse:
        if chunk.reply:
            return whole(chunk.reply, self._turn, "")
        self._text += chunk
        self._thinking += chunk.thinking
        self._calls += chunk.tool_calls
        extra = {"thinking_delta": chunk.thinking} if chunk.thinking else {}
        message = ChatMessage(role="assistant", blocks=_blocks(self._text, self._thinking, self._calls))
        return ChatResponse(message=message, delta=chunk.text, additional_kwargs=extra)


def completion(response: ChatResponse) -> CompletionResponse:
    return CompletionResponse(
        text=response.message.content or "",
        delta=response.delta,
        logprobs=response.logprobs,
        raw=response.raw,
        additional_kwargs=response.additional_kwargs,
    )


def objects(output_cls: Any) -> Callable[[ChatResponse], Any]:
    """Reads a streamed object: unchecked while it grows, and as an `output_cls` once it is whole."""
    unfinished = create_flexible_model(output_cls)

    def read(response: ChatResponse) -> Any:
        text = response.message.content or "{}"
        if "receipt" in response.additional_kwargs:
            return output_cls.model_validate_json(text)
        try:
            return unfinished.model_construct(**from_json(text, allow_partial="trailing-strings"))
        except ValueError:
            # The stream's end will say what is wrong.
            return unfinished.model_construct()

    return read
