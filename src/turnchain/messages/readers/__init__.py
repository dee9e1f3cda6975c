"""One small reader for each kind of conversation file. A reader turns its kind into messages in OpenAI's shape."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from turnchain.errors import SnapshotError
from turnchain.messages.readers import chatgpt, claude, completions, open_webui, requests, sharegpt


class Reader(Protocol):
    def matches(self, conversation: Mapping[str, Any]) -> bool: ...

    def read(self, conversation: Mapping[str, Any]) -> list[Any]: ...


# The first that matches reads the conversation.
READERS: Sequence[Reader] = (chatgpt, claude, open_webui, sharegpt, requests, completions)


def messages_in(conversation: Any) -> list[Any]:
    if isinstance(conversation, list):
        conversation = {"messages": conversation}
    readers = READERS if isinstance(conversation, dict) else ()
    reader = next((reader for reader in readers if reader.matches(conversation)), None)
    if reader is None:
        raise SnapshotError("It holds no list of messages. docs/formats.md lists the formats that load.")
    try:
        return reader.read(conversation)
    except (AttributeError, KeyError, TypeError) as error:
        raise SnapshotError(f"A field is missing, or has the wrong type for this format ({error!r}).") from error


def title_of(conversation: Any) -> str | None:
    fields = conversation if isinstance(conversation, dict) else {}
    chat = fields["chat"] if isinstance(fields.get("chat"), dict) else {}
    title = fields.get("title") or fields.get("name") or chat.get("title")
    return title if isinstance(title, str) else None
