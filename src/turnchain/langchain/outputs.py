"""Replies as LangChain messages and chunks."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk

from turnchain.model.reply import Chunk, Reply


def _closing_fields(reply: Reply) -> dict[str, Any]:
    """What is known only at the end. Chunks are merged by adding them up, so only the last may carry these."""
    receipt = reply.receipt
    reason = "length" if reply.state != "complete" else "tool_calls" if reply.tool_calls else "stop"
    fields: dict[str, Any] = {
        "response_metadata": {
            "model_name": receipt.model["name"],
            "finish_reason": reason,
            "normalized_finish_reason": reason.removesuffix("s"),
            "receipt": receipt.to_dict(),
        },
        "additional_kwargs": {} if reply.parsed is None else {"parsed": reply.parsed},
    }
    if receipt.input_tokens is not None and receipt.output_tokens is not None:
        fields["usage_metadata"] = {
            "input_tokens": receipt.input_tokens,
            "output_tokens": receipt.output_tokens,
            "total_tokens": receipt.input_tokens + receipt.output_tokens,
            "input_token_details": {} if receipt.cached_tokens is None else {"cache_read": receipt.cached_tokens},
        }
    return fields


def message(reply: Reply) -> AIMessage:
    fields = _closing_fields(reply)
    if reply.thinking:
        fields["additional_kwargs"]["reasoning_content"] = reply.thinking
    calls = [tool_call(name=call.name, args=call.arguments, id=call.id) for call in reply.tool_calls]
    return AIMessage(reply.text, tool_calls=calls, **fields)


class ChunkConverter:
    """Gives each kind of content a chunk of its own, since LangChain numbers blocks by where the kind changes."""

    def __init__(self, output_version: str | None) -> None:
        self._calls = 0
        self._as_blocks = output_version == "v1"

    def __call__(self, chunk: Chunk) -> Iterator[ChatGenerationChunk]:
        if chunk.thinking:
            yield _generation("", additional_kwargs={"reasoning_content": chunk.thinking})
        if chunk:
            yield _generation(chunk.text)
        for call in chunk.tool_calls:
            # As content blocks, a call numbered 0 would be merged into the thinking or text that came first.
            index = self._calls + 1000 * self._as_blocks
            yield _generation(
                "",
                tool_call_chunks=[tool_call_chunk(name=call.name, args=call.arguments_json, id=call.id, index=index)],
            )
            self._calls += 1
        if chunk.reply:
            yield _generation("", chunk_position="last", **_closing_fields(chunk.reply))


def _generation(content: str, **fields: Any) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=AIMessageChunk(content=content, **fields))
