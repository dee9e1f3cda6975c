"""Fine-tuning lines of a prompt and its completion. Each is a text, or a list of messages."""

from collections.abc import Mapping
from typing import Any

from turnchain.messages.readers.calls import mended
from turnchain.messages.readers.requests import system_of


def matches(conversation: Mapping[str, Any]) -> bool:
    return "prompt" in conversation and "completion" in conversation


def read(conversation: Mapping[str, Any]) -> list[Any]:
    messages = system_of(conversation)
    for key, role in (("prompt", "user"), ("completion", "assistant")):
        value = conversation[key]
        messages += value if isinstance(value, list) else [{"role": role, "content": value}]
    return mended(messages)
