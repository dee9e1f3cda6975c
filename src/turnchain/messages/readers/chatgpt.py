"""ChatGPT's data export."""

from collections.abc import Mapping
from typing import Any

from turnchain.messages.message import call_id
from turnchain.messages.readers.branches import live_branch
from turnchain.messages.readers.calls import decoded

_THINKING = ("thoughts", "reasoning_recap")
# The user's custom instructions, and what the app remembers about them.
_INSTRUCTIONS = ("user_profile", "user_instructions", "model_set_context")


def matches(conversation: Mapping[str, Any]) -> bool:
    return isinstance(conversation.get("mapping"), dict)


def read(conversation: Mapping[str, Any]) -> list[Any]:
    branch = live_branch(conversation["mapping"], conversation.get("current_node"), "parent")
    instructions: list[str] = []
    messages: list[dict[str, Any]] = []
    for position, item in enumerate(node["message"] for node in branch if node.get("message")):
        author, content = item["author"], item.get("content") or {}
        instructions += filter(None, map(content.get, _INSTRUCTIONS))
        blocks = [] if content.get("content_type") in _THINKING else _blocks(content)
        if author["role"] == "system":
            instructions += (block["text"] for block in blocks if block["type"] == "text")
        elif author["role"] == "tool":
            _add_result(messages, author.get("name") or "tool", blocks, position)
        elif author["role"] == "assistant" and (item.get("recipient") or "all") != "all":
            messages.append(_call(item["recipient"], "\n".join(block.get("text", "") for block in blocks), position))
        elif blocks:
            messages.append({"role": author["role"], "content": blocks})
    system = "\n\n".join(dict.fromkeys(instructions))
    return [{"role": "system", "content": system}, *messages] if system else messages


def _blocks(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The export only points to images and sound, so those become attachments."""
    blocks = []
    for part in filter(None, content.get("parts") or [content.get("text") or content.get("result")]):
        text = part if isinstance(part, str) else part.get("text")
        blocks.append({"type": "text", "text": text} if text else {**part, "type": part.get("content_type", "file")})
    return blocks


def _call(name: str, text: str, position: int) -> dict[str, Any]:
    """Some tools take JSON, and others a piece of code or a query."""
    arguments = decoded(text) if text else {}
    call = {"id": call_id(name, position), "name": name}
    call_with_input = {**call, "arguments": arguments if isinstance(arguments, dict) else {"input": text}}
    return {"role": "assistant", "content": "", "tool_calls": [call_with_input]}


def _add_result(messages: list[dict[str, Any]], name: str, blocks: list[dict[str, Any]], position: int) -> None:
    """A tool may answer in several messages, or speak unasked, as the one that reads an uploaded file does."""
    if messages and messages[-1]["role"] == "tool":
        messages[-1]["content"] += blocks
        return
    if not (messages and "tool_calls" in messages[-1]):
        if not blocks:
            return
        messages.append(_call(name, "", position))
    messages.append({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": blocks})
