"""Writes messages in OpenAI's, LangChain's and LlamaIndex's shapes. A framework is imported only when asked for."""

from collections.abc import Iterable
from typing import Any

from turnchain.errors import needs_extra
from turnchain.messages import origins
from turnchain.messages.message import InvalidCall, Message


def to_openai(message: Message) -> dict[str, Any]:
    record = message.to_dict()
    if message.tool_calls:
        record["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in message.tool_calls
        ]
    return record


def invalid_call_to_langchain(call: InvalidCall) -> Any:
    return {"type": "invalid_tool_call", "name": call.name, "args": call.text, "id": call.id, "error": call.error}


def to_langchain(messages: Iterable[Message]) -> list[Any]:
    with needs_extra("langchain"):
        from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

    def convert(message: Message) -> Any:
        if message.role == "tool":
            return ToolMessage(message.content, tool_call_id=message.tool_call_id)
        if message.role != "assistant":
            return (HumanMessage if message.role == "user" else SystemMessage)(message.content, name=message.name)
        metadata: dict[str, Any] = {"finish_reason": "length"} if message.partial else {}
        if message.receipt:
            metadata["receipt"] = message.receipt.to_dict()
        calls = [{"name": call.name, "args": call.arguments, "id": call.id} for call in message.tool_calls]
        return AIMessage(
            message.content,
            name=message.name,
            tool_calls=calls,
            invalid_tool_calls=list(map(invalid_call_to_langchain, message.invalid_calls)),
            additional_kwargs={"reasoning_content": message.thinking} if message.thinking else {},
            response_metadata=metadata,
        )

    return [convert(message) for message in messages]


def to_llamaindex(messages: Iterable[Message]) -> list[Any]:
    with needs_extra("llamaindex"):
        from llama_index.core.base.llms.types import ChatMessage, TextBlock, ThinkingBlock, ToolCallBlock

    def convert(message: Message) -> Any:
        blocks: list[Any] = [ThinkingBlock(content=message.thinking)] if message.thinking else []
        blocks += [TextBlock(text=message.content)] if message.content or not message.tool_calls else []
        blocks += [
            ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
            for call in message.tool_calls
        ]
        extra = {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key)) is not None}
        converted = ChatMessage(role=message.role, blocks=blocks, additional_kwargs=extra)
        if message.receipt or message.partial or message.pinned or message.invalid_calls:
            origins.remember(converted, message)
        return converted

    return [convert(message) for message in messages]
