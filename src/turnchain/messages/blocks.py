"""Reads a message's content blocks, in the shapes of both frameworks and of the hosted models behind them."""

import base64
import binascii
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import IOBase
from typing import Any

from turnchain.errors import ImageError, LimitError, MessageError
from turnchain.messages import canonical

IMAGE_KINDS = ("image", "image_url", "input_image")
# Each kind of text block, and the field that holds its text.
_TEXT = {"text": "text", "input_text": "text", "output_text": "text", "text-plain": "text", "refusal": "refusal"}
_THINKING = ("thinking", "reasoning", "redacted_thinking", "reasoning_content", "reasoningContent")
_CALLS = ("tool_call", "tool_use", "function_call", "toolUse")
_RESULTS = ("tool_result", "toolResult")
_NOTHING_TO_KEEP = ("cache", "cachePoint", "invalid_tool_call", "tool_call_chunk")


def fields_of(value: Any) -> Mapping[str, Any]:
    if type(value) is dict or isinstance(value, Mapping):
        return value
    return getattr(value, "__dict__", {})


def kind_of(block: Mapping[str, Any]) -> str:
    """Bedrock's blocks name their kind by their only key."""
    kind = block.get("block_type") or block.get("type") or (next(iter(block)) if len(block) == 1 else "")
    return kind if isinstance(kind, str) else ""


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, blocks: Any, role: str) -> Content:
        if not isinstance(blocks, list | None):
            raise MessageError(f"A message's content must be text or a list of blocks, not {type(blocks).__name__}.")
        content = cls()
        for block in blocks or ():
            content._add(block, role, depth=0)
        return content

    def _add(self, block: Any, role: str, depth: int) -> None:
        if depth > canonical.MAX_NESTING:
            raise LimitError(f"Content blocks may nest at most {canonical.MAX_NESTING} levels deep.")
        fields = {"type": "text", "text": block} if isinstance(block, str) else fields_of(block)
        kind = kind_of(fields)
        if isinstance(text := fields.get(_TEXT.get(kind, "")), str):
            self.texts.append(text)
        elif kind == "json" and "json" in fields:
            self.texts.append(_as_json(fields["json"]))
        elif kind in _THINKING:
            texts = (fields.get(key) for key in ("thinking", "reasoning", "content"))
            self.thoughts += [text for text in texts if isinstance(text, str)]
        elif kind in _CALLS and role == "assistant":
            self.calls.append(fields.get("toolUse", fields))
        elif kind in _RESULTS:
            parts = fields_of(fields.get("toolResult", fields)).get("content")
            for part in parts if isinstance(parts, list) else [parts or ""]:
                self._add(part, "tool", depth + 1)
        elif kind in IMAGE_KINDS and (image := _image_bytes(fields)) is not None:
            self.images.append(image)
        elif "block_type" not in fields and "type" not in fields and kind not in (*IMAGE_KINDS, *_NOTHING_TO_KEEP):
            # A tool may return a list of numbers or of records, which frameworks pass on as its blocks.
            if role != "tool":
                raise MessageError(f"A content block must be text or have a type, unlike this {type(block).__name__}.")
            self.texts.append(_as_json(block))
        elif kind not in _NOTHING_TO_KEEP:
            self.attachments.append(_as_json({key: value for key, value in fields.items() if value is not None}))


def _as_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        return base64.b64encode(item).decode() if isinstance(item, bytes) else fields_of(item) or str(item)

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
        # What could be saved but not loaded again is refused now.
        canonical.parse(text)
        return text
    except (TypeError, ValueError, RecursionError) as error:
        raise MessageError(f"A content block is not JSON data: {error}.") from error


def _image_bytes(fields: Mapping[str, Any]) -> bytes | None:
    """None if the block only names a URL or a file, which is never opened."""
    if isinstance(inner := fields.get("image"), Mapping):
        fields = inner
    source = fields.get("image_url") or fields.get("source") or fields
    source = source if isinstance(source, Mapping) else {"url": source}
    if isinstance(raw := source.get("bytes"), bytes):
        return raw
    data = source.get("base64") or source.get("data") or source.get("image")
    if isinstance(data, IOBase):
        data.seek(0)
        return bytes(data.read())
    if not data:
        if not (address := str(source.get("url"))).startswith("data:"):
            return None
        data = address.partition(",")[2]
    try:
        return base64.b64decode(data)
    except (binascii.Error, TypeError, ValueError) as error:
        raise ImageError(f"An image block is not valid base64: {error}.") from error
