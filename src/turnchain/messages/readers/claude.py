"""Claude's data export."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from turnchain.messages.readers.branches import live_branch
from turnchain.messages.readers.calls import mended


def matches(conversation: Mapping[str, Any]) -> bool:
    return isinstance(conversation.get("chat_messages"), list)


def read(conversation: Mapping[str, Any]) -> list[Any]:
    items = conversation["chat_messages"]
    # Some exports have no links between messages, and so no branches.
    if any(item.get("parent_message_uuid") for item in items):
        nodes = {item["uuid"]: item for item in items}
        items = live_branch(nodes, conversation.get("current_leaf_message_uuid"), "parent_message_uuid")
    messages = []
    for item in items:
        blocks = item.get("content") or [{"type": "text", "text": item.get("text") or ""}]
        is_reply = item["sender"] == "assistant"
        messages += _steps(blocks) if is_reply else [{"role": item["sender"], "content": [*_files(item), *blocks]}]
    return mended(messages)


def _files(item: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The export has the text of documents and of long pastes, and only the names of other files."""
    blocks = []
    for file in [*(item.get("attachments") or ()), *(item.get("files") or ())]:
        text = file.get("extracted_content")
        blocks.append({"type": "text", "text": text} if text else {**file, "type": "file"})
    return blocks


def _steps(blocks: list[Any]) -> list[dict[str, Any]]:
    """One exported answer holds all its steps: text and calls, their results, and more text."""
    messages: list[dict[str, Any]] = []
    for are_results, run in groupby(blocks, lambda block: block.get("type") == "tool_result"):
        if not are_results:
            messages.append({"role": "assistant", "content": list(run)})
            continue
        for result in run:
            link = {"tool_call_id": result.get("tool_use_id"), "name": result.get("name")}
            messages.append({"role": "tool", "content": result.get("content"), **link})
    return messages
