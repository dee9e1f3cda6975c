"""Replies as LangChain messages and chunks."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk

from turnchain.messages.export import invalid_call_to_langchain, langchain_metadata
from turnchain.model.reply import Chunk, Reply
from turnchain.prompt.request import Logprob


def _closing_fields(reply: Reply) -> dict[str, Any]:
    """What is known only at the end. Chunks are merged by adding them up, so only the last may carry these."""
    receipt = reply.receipt
    reason = "length" if reply.state != "complete" else "tool_calls" if reply.tool_calls else "stop"
    fields: dict[str, Any] = {
        "response_metadata": {
            **langchain_metadata(reply.message),
            "model_name": receipt.model["name"],
            "finish_reason": reason,
            "normalized_finish_reason": reason.removesuffix("s"),
        },
        "additional_kwargs": {} if reply.parsed is None else {"parsed": reply.parsed},
    }
    if reply.logprobs is not None:
        fields["response_metadata"]["logprobs"] = {"content": list(map(_write_logprob, reply.logprobs))}
    if receipt.input_tokens is not None and receipt.output_tokens is not None:
        fields["usage_metadata"] = {
            "input_tokens": receipt.input_tokens,
            "output_tokens": receipt.output_tokens,
            "total_tokens": receipt.input_tokens + receipt.output_tokens,
            "input_token_details": {} if receipt.cached_tokens is None else {"cache_read": receipt.cached_tokens},
        }
    return fields


def _write_logprob(logprob: Logprob) -> dict[str, Any]:
    """In OpenAI's shape."""

    def entry(one: Logprob) -> dict[str, Any]:
        return {"token": one.token, "bytes": list(one.bytes), "logprob": one.logprob}

    return entry(logprob) | {"top_logprobs": list(map(entry, logprob.top))}


def read_logprobs(message: AIMessage) -> tuple[Logprob, ...] | None:
    def read(entry: dict[str, Any]) -> Logprob:
        top = tuple(map(read, entry.get("top_logprobs", ())))
        return Logprob(entry["token"], bytes(entry["bytes"]), entry["logprob"], top)

    logprobs = message.response_metadata.get("logprobs")
    return None if logprobs is None else tuple(map(read, logprobs["content"]))


def message(reply: Reply) -> AIMessage:
    fields = _closing_fields(reply)
    if reply.thinking:
        fields["additional_kwargs"]["reasoning_content"] = reply.thinking
    calls = [tool_call(name=call.name, args=call.arguments, id=call.id) for call in reply.tool_calls]
    invalid = list(map(invalid_call_to_langchain, reply.invalid_calls))
    return AIMessage(reply.text, tool_calls=calls, invalid_tool_calls=invalid, **fields)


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
            yield self._call(call.name, call.arguments_json, call.id)
        for invalid in chunk.invalid_calls:
            # LangChain takes any streamed call whose arguments parse for a good one, so the error stands before them.
            yield self._call(invalid.name, f"{invalid.error} {invalid.text}", invalid.id)
        if chunk.reply:
            yield last_chunk(chunk.reply)

    def _call(self, name: str, arguments: str, id: str) -> ChatGenerationChunk:
        # As content blocks, a call numbered 0 would be merged into the thinking or text that came first.
        index = self._calls + 1000 * self._as_blocks
        self._calls += 1
        return _generation("", tool_call_chunks=[tool_call_chunk(name=name, args=arguments, id=id, index=index)])


def last_chunk(reply: Reply) -> ChatGenerationChunk:
    return _generation("", chunk_position="last", **_closing_fields(reply))


def _generation(content: str, **fields: Any) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=AIMessageChunk(content=content, **fields))
