"""Open WebUI's chat export."""

import html
import re
from collections.abc import Mapping
from typing import Any

from turnchain.messages.readers.branches import live_branch
from turnchain.messages.readers.calls import decoded, mended

# The app writes thinking and tool calls into an answer's text, as HTML.
_THINKING = re.compile(r'<details type="reasoning"[^>]*>.*?</details>\s*', re.DOTALL)
_CALL = re.compile(r'\s*<details type="tool_calls"([^>]*)>\s*<summary>.*?</summary>(.*?)</details>\s*', re.DOTALL)
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


def matches(conversation: Mapping[str, Any]) -> bool:
    history = _chat(conversation).get("history")
    return isinstance(history, dict) and isinstance(history.get("messages"), dict)


def read(conversation: Mapping[str, Any]) -> list[Any]:
    chat = _chat(conversation)
    system = (chat.get("params") or {}).get("system")
    messages: list[Any] = [{"role": "system", "content": system}] if system else []
    for item in live_branch(chat["history"]["messages"], chat["history"].get("currentId"), "parentId"):
        if item["role"] == "assistant":
            messages += _steps(item.get("content") or "")
        else:
            files = [_file(file) for file in item.get("files") or ()]
            messages.append({"role": item["role"], "content": [*files, item["content"]] if files else item["content"]})
    return mended(messages)


def _chat(conversation: Mapping[str, Any]) -> Mapping[str, Any]:
    chat = conversation.get("chat")
    return chat if isinstance(chat, dict) else conversation


def _file(file: Mapping[str, Any]) -> Mapping[str, Any]:
    """An image whose bytes are in the export is loaded. Any other file becomes an attachment."""
    is_inline = str(file.get("url")).startswith("data:image/")
    return {"type": "image_url", "image_url": file["url"]} if is_inline else {**file, "type": "file"}


def _steps(content: str) -> list[dict[str, Any]]:
    text, *rest = _CALL.split(_THINKING.sub("", content))
    messages: list[dict[str, Any]] = []
    for attributes, body, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        fields = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(attributes)}
        call = {"id": fields.get("id"), "name": fields["name"], "arguments": fields.get("arguments")}
        messages.append({"role": "assistant", "content": text, "tool_calls": [call]})
        if fields.get("done") == "true":
            result = fields.get("result") or html.unescape(body.strip())
            messages.append({"role": "tool", "content": plain if isinstance(plain := decoded(result), str) else result})
        text = following
    return [*messages, {"role": "assistant", "content": text}] if text or not messages else messages
