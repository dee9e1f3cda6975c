"""Writes messages in OpenAI's, LangChain's and LlamaIndex's shapes. A framework is imported only when asked for."""

import base64
from collections.abc import Iterable
from typing import Any

from turnchain.errors import needs_extra
from turnchain.messages import canonical, marks
from turnchain.messages.message import InvalidCall, Message

_IMAGE_TYPES = {b"\xff\xd8": "image/jpeg", b"GI": "image/gif", b"RI": "image/webp"}


def _image_block(data: bytes) -> dict[str, Any]:
    kind = _IMAGE_TYPES.get(data[:2], "image/png")
    return {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": kind}


def to_openai(message: Message) -> dict[str, Any]:
    record = message.to_dict(with_images=False)
    if message.images:
        urls = ("data:{mime_type};base64,{base64}".format(**_image_block(data)) for data in message.images)
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        record["content"] = [*images, {"type": "text", "text": message.content}]
    if message.tool_calls:
        record["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in message.tool_calls
        ]
    return record


def invalid_call_to_langchain(call: InvalidCall) -> Any:
    return {"type": "invalid_tool_call", "name": call.name, "args": call.text, "id": call.id, "error": call.error}


def langchain_metadata(message: Message) -> dict[str, Any]:
    """The message's marks, in the `response_metadata` that every LangChain message has and no model is sent."""
    found = message.marks()
    metadata: dict[str, Any] = {"finish_reason": "length"} if message.partial else {}
    if message.receipt:
        metadata["receipt"] = message.receipt.to_dict()
    own = {name: value for name, value in found.items() if name not in ("receipt", "partial", "thinking")}
    return metadata | ({marks.KEY: own} if own else {})


def to_langchain(messages: Iterable[Message]) -> list[Any]:
    with needs_extra("langchain"):
        from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

    def convert(message: Message) -> Any:
        content: Any = message.content
        # A hosted model may be able to read a file or a link that was given to it.
        attached = [] if message.role == "assistant" else list(map(canonical.parse, message.attachments))
        if blocks := [*map(_image_block, message.images), *(block for block in attached if "type" in block)]:
            content = [*blocks, {"type": "text", "text": content}]
        metadata = langchain_metadata(message)
        if message.role == "tool":
            return ToolMessage(content, tool_call_id=message.tool_call_id, response_metadata=metadata)
        if message.role != "assistant":
            kind = HumanMessage if message.role == "user" else SystemMessage
            return kind(content, name=message.name, response_metadata=metadata)
        return AIMessage(
            content,
            name=message.name,
            tool_calls=[{"name": call.name, "args": call.arguments, "id": call.id} for call in message.tool_calls],
            invalid_tool_calls=list(map(invalid_call_to_langchain, message.invalid_calls)),
            additional_kwargs={"reasoning_content": message.thinking} if message.thinking else {},
            response_metadata=metadata,
        )

    return [convert(message) for message in messages]


def to_llamaindex(messages: Iterable[Message], kind: Any = None) -> list[Any]:
    """`kind` is a subclass of MarkedMessage to use for every message."""
    with needs_extra("llamaindex"):
        from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock, ThinkingBlock, ToolCallBlock

        from turnchain.messages.marked import MarkedMessage

    def convert(message: Message) -> Any:
        blocks: list[Any] = [ThinkingBlock(content=message.thinking)] if message.thinking else []
        blocks += [ImageBlock(image=base64.b64encode(data)) for data in message.images]
        blocks += [TextBlock(text=message.content)] if message.content or not message.tool_calls else []
        blocks += [
            ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
            for call in message.tool_calls
        ]
        extra = {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key)) is not None}
        fields: dict[str, Any] = {"role": message.role, "blocks": blocks, "additional_kwargs": extra}
        if (found := message.marks()) or kind:
            return (kind or MarkedMessage)(**fields, turnchain=found)
        return ChatMessage(**fields)

    return [convert(message) for message in messages]
