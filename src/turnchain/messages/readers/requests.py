"""A list of messages, alone or in a request for OpenAI or Anthropic, a batch line or a dumped LangChain value."""

from collections.abc import Iterator, Mapping
from typing import Any

from turnchain.messages.readers.calls import mended

# Where OpenAI's batch lines, Anthropic's batch lines and LangChain hold the request.
_WRAPPERS = ("body", "params", "kwargs")


def matches(conversation: Mapping[str, Any]) -> bool:
    return list_in(_body(conversation)) is not None


def read(conversation: Mapping[str, Any]) -> list[Any]:
    body = _body(conversation)
    messages = mended(part for message in list_in(body) or () for part in _results_apart(message))
    return [*system_of(body), *messages]


def system_of(body: Mapping[str, Any]) -> list[Any]:
    system = body.get("system") or body.get("system_prompt")
    return [{"role": "system", "content": system}] if system else []


def _body(conversation: Mapping[str, Any]) -> Mapping[str, Any]:
    wrapped = (conversation.get(key) for key in _WRAPPERS)
    return next((body for body in wrapped if isinstance(body, dict) and list_in(body) is not None), conversation)


def list_in(body: Mapping[str, Any]) -> list[Any] | None:
    messages = body.get("messages", body.get("conversations"))
    return messages if isinstance(messages, list) else None


def _results_apart(message: Any) -> Iterator[Any]:
    """Anthropic puts tools' results into a user's message, before anything that the user says."""
    is_users = isinstance(message, dict) and message.get("role") == "user"
    blocks = message["content"] if is_users and isinstance(message.get("content"), list) else []
    results = [block for block in blocks if isinstance(block, dict) and block.get("type") == "tool_result"]
    for result in results:
        yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": result.get("content")}
    if not results:
        yield message
    elif said := [block for block in blocks if block not in results]:
        yield {**message, "content": said}
