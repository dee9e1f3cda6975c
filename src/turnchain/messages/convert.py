"""Reads one message in any of the shapes people hold: pairs, OpenAI and ShareGPT dicts, and both frameworks'.

Framework objects are recognised by their fields, so neither framework is imported.
"""

import base64
import binascii
from collections.abc import Mapping
from io import IOBase
from typing import Any

from turnchain.errors import ImageError, MessageError
from turnchain.messages import canonical, origins
from turnchain.messages.message import InvalidCall, Message, ToolCall, call_id
from turnchain.messages.receipt import Receipt

ROLE_NAMES = {
    alias: role
    for role, aliases in {
        "system": ("system", "developer", "SystemMessageChunk"),
        "user": ("user", "human", "HumanMessageChunk"),
        "assistant": ("assistant", "ai", "AIMessageChunk", "gpt", "chatgpt", "model", "chatbot"),
        "tool": ("tool", "function", "ToolMessageChunk"),
    }.items()
    for alias in aliases
}
_TEXT = ("text", "input_text", "output_text")
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_call", "tool_use")
_IMAGES = ("image", "image_url", "input_image")


def message_fields(value: Any) -> Mapping[str, Any] | None:
    """The fields of `value` if it is shaped like one message, else None."""
    if isinstance(value, tuple | list):
        is_pair = len(value) == 2 and isinstance(value[0], str) and value[0] in ROLE_NAMES
        return {"role": value[0], "content": value[1]} if is_pair else None
    fields = getattr(value, "__dict__", None)
    if fields is not None and "additional_kwargs" in fields:
        return fields if "blocks" in fields or "content" in fields else None
    if not isinstance(value, Mapping):
        # The OpenAI client's message objects.
        return value.model_dump() if fields and "role" in fields and "tool_calls" in fields else None
    if "lc" in value and isinstance(value.get("kwargs"), Mapping):
        return value["kwargs"]  # type: ignore[no-any-return]
    if "type" in value and isinstance(value.get("data"), Mapping) and "content" in value["data"]:
        return {"type": value["type"], **value["data"]}
    if "from" in value and "value" in value and str(value["from"]) in ROLE_NAMES:
        return {"role": value["from"], "content": value["value"]}
    has_role = "role" in value or str(value.get("type")) in ROLE_NAMES
    return value if has_role and any(key in value for key in ("content", "blocks", "tool_calls")) else None


def read_message(value: Any, fields: Mapping[str, Any], images: list[bytes] | None = None) -> Message:
    """The Message for `value`. Its images go into `images`; without that list they are an error."""
    original = origins.recall(value)
    message = _read_fields(fields, images)
    return original if isinstance(original, Message) and original == message else message


def _read_fields(fields: Mapping[str, Any], images: list[bytes] | None) -> Message:
    named = fields.get("role") or fields.get("type")
    role = ROLE_NAMES.get(named) if isinstance(named, str) else None
    if role is None:
        raise MessageError(f"The role {named!r} is not one of system, user, assistant, tool.")
    extra = _mapping(fields.get("additional_kwargs"))
    content = fields.get("blocks", fields.get("content"))
    calls: list[Any] = []
    if not isinstance(content, str):
        # LlamaIndex puts a newline between text blocks; LangChain puts nothing.
        content = _read_blocks(content, "\n" if "blocks" in fields else "", calls, images if role == "user" else None)
    if role == "tool":
        return Message(role, content, tool_call_id=fields.get("tool_call_id", extra.get("tool_call_id")))
    if role != "assistant":
        return Message(role, content, name=fields.get("name") or extra.get("name"))

    if fields.get("function_call"):
        raise MessageError("It holds a legacy function_call. Rewrite it as tool_calls.")
    metadata = _mapping(fields.get("response_metadata"))
    # A stream that was added up has lost each invalid call's error, which our metadata still holds.
    invalid = fields.get("invalid_tool_calls") and (metadata.get("invalid_tool_calls") or fields["invalid_tool_calls"])
    invalid = invalid or []
    # OpenAI's own form of the calls, which LangChain keeps as well, holds the invalid ones too.
    calls = fields.get("tool_calls") or calls or (not invalid and extra.get("tool_calls")) or []
    if not isinstance(calls, list | tuple) or not isinstance(invalid, list | tuple):
        raise MessageError("tool_calls must be a list.")
    receipt, cut_off = _provenance(metadata)
    return Message(
        role,
        content or fields.get("refusal") or "",
        name=fields.get("name") or extra.get("name"),
        tool_calls=tuple(map(read_call, calls)),
        partial=cut_off,
        receipt=receipt,
        invalid_calls=tuple(map(_read_invalid_call, invalid)),
        thinking=_thinking(fields, extra) if calls or invalid else "",
    )


def _thinking(fields: Mapping[str, Any], extra: Mapping[str, Any]) -> str:
    if isinstance(text := fields.get("reasoning_content") or extra.get("reasoning_content"), str):
        return text
    blocks = fields.get("blocks", fields.get("content"))
    thoughts = [b for b in map(_mapping, blocks if isinstance(blocks, list) else ()) if _kind(b) in _THINKING]
    texts = (thought.get(key) for thought in thoughts for key in ("thinking", "reasoning", "content"))
    return "".join(text for text in texts if isinstance(text, str))


def _kind(block: Mapping[str, Any]) -> Any:
    return block.get("block_type") or block.get("type")


def _read_invalid_call(value: Any) -> InvalidCall:
    name, text, error, id = (_mapping(value).get(key) or "" for key in ("name", "args", "error", "id"))
    return InvalidCall(name=name, text=text, error=error, id=id or call_id(name, text))


def _provenance(metadata: Mapping[str, Any]) -> tuple[Receipt | None, bool]:
    if not metadata:
        return None, False
    if "receipt_version" in _mapping(metadata.get("receipt")):
        receipt = Receipt.of(metadata["receipt"])
        return receipt, receipt.state != "complete"
    return None, metadata.get("finish_reason") == "length"


def _mapping(value: Any) -> Mapping[str, Any]:
    if type(value) is dict or isinstance(value, Mapping):
        return value
    return getattr(value, "__dict__", {})


def read_call(value: Any) -> ToolCall:
    if isinstance(value, ToolCall):
        return value
    fields = _mapping(value)
    fields = {**fields, **_mapping(fields.get("function"))}
    arguments = next((fields[key] for key in ("arguments", "args", "tool_kwargs", "input") if key in fields), None)
    return ToolCall(
        fields.get("name", fields.get("tool_name", "")), arguments, fields.get("id", fields.get("tool_call_id"))
    )


def _read_blocks(blocks: Any, separator: str, calls: list[Any], images: list[bytes] | None) -> str:
    if blocks is None:
        return ""
    if not isinstance(blocks, list):
        raise MessageError(f"A message's content must be text or a list of blocks, not {type(blocks).__name__}.")
    texts = []
    for block in blocks:
        fields = {"type": "text", "text": block} if isinstance(block, str) else _mapping(block)
        kind = _kind(fields)
        if kind in _TEXT and isinstance(fields.get("text"), str):
            texts.append(fields["text"])
        elif kind == "json" and "json" in fields:
            texts.append(canonical.dumps(fields["json"]))
        elif kind in _CALLS:
            calls.append(fields)
        elif kind in _IMAGES and images is not None:
            images.append(_read_image(fields))
        elif kind in _IMAGES:
            raise ImageError("A history is text. Images belong to the current question, or in images=[...].")
        elif kind not in _THINKING and kind not in ("cache", "invalid_tool_call"):
            raise MessageError(f"A content block of type {kind!r} cannot be read as text.")
    return separator.join(texts)


def _read_image(fields: Mapping[str, Any]) -> bytes:
    source = fields.get("image_url") or fields.get("source") or fields
    source = source if isinstance(source, Mapping) else {"url": source}
    data = source.get("base64") or source.get("data") or source.get("image")
    if isinstance(data, IOBase):
        data.seek(0)
        return bytes(data.read())
    if not data:
        address = str(source.get("url"))
        if not address.startswith("data:"):
            raise ImageError("An image block names a URL or a file, which turnchain never opens. Send its bytes.")
        data = address.partition(",")[2]
    try:
        return base64.b64decode(data)
    except (binascii.Error, TypeError, ValueError) as error:
        raise ImageError(f"An image block is not valid base64: {error}.") from error
