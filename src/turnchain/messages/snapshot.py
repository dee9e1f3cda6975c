"""The snapshot format, and the saved file that wraps one. docs/formats.md defines both."""

import base64
from collections.abc import Mapping
from typing import Any

from turnchain.errors import EditedFileError, LimitError, MessageError, SnapshotError
from turnchain.messages import canonical, marks
from turnchain.messages.chain import EMPTY, Link, snapshot_opening
from turnchain.messages.message import Message, ToolCall

MAX_BYTES = 256 * 2**20
_PORTABLE_MESSAGES, _PORTABLE_CHARACTERS, _PORTABLE_BYTES = 128, 262_144, 2**20
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "images"}


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise LimitError(f"A conversation file or snapshot may be at most {MAX_BYTES // 2**20} MiB.")


def write(tip: Link, *, portable: bool = False) -> str:
    messages = tip.since(0)
    text = snapshot_opening(tip.version) + ",".join(message.to_json() for message in messages) + "]}"
    size = len(text.encode())
    check_size(size)
    if portable:
        faults = {
            "tool calls, images, names, empty text or a later system message": tip.version != 1,
            f"more than {_PORTABLE_MESSAGES} messages": len(messages) > _PORTABLE_MESSAGES,
            f"a message over {_PORTABLE_CHARACTERS:,} characters": any(
                len(message.content) > _PORTABLE_CHARACTERS for message in messages
            ),
            "more than 1 MiB": size > _PORTABLE_BYTES,
        }
        if found := [fault for fault, present in faults.items() if present]:
            raise SnapshotError(f"A portable snapshot cannot hold {' or '.join(found)}. Trim or slice the history.")
    return text


def write_with_marks(tip: Link) -> bytes:
    texts: dict[str, str] = {}
    kept = {str(link.length - 1): marks.to_keep(link, texts) for link in reversed(list(tip.back()))}
    kept = {index: found for index, found in kept.items() if found}
    # Version 2 is used only when version 1 cannot hold the conversation.
    is_first = tip.version < 3 and all(found.keys() <= marks.FIRST_TYPES.keys() for found in kept.values())
    inputs = "" if is_first else f',"inputs":{canonical.dumps(texts)}'
    data = (
        f'{{"turnchain_file":{1 if is_first else 2},"sha256":"{tip.sha256()}",'
        f'"snapshot":{write(tip)},"marks":{canonical.dumps(kept)}{inputs}}}\n'
    ).encode()
    check_size(len(data))
    return data


def read_with_marks(document: Mapping[str, Any]) -> Link:
    if document["turnchain_file"] not in (1, 2):
        raise SnapshotError(f"File version {document['turnchain_file']!r} is unknown. Upgrade turnchain to read it.")
    kept, texts = document.get("marks"), document.get("inputs", {})
    if not isinstance(kept, dict) or not isinstance(texts, dict):
        raise SnapshotError("The file's marks and inputs must be objects.")
    tip = read(document.get("snapshot"), kept, texts)
    if not all(key.isdecimal() and int(key) < tip.length for key in kept):
        raise SnapshotError("The file has marks for messages that it does not hold.")
    if tip.sha256() != document.get("sha256") or marks.first_changed(texts):
        raise EditedFileError(
            "The messages or their inputs do not match the file's hashes: they were edited after saving. "
            'To accept the edit, load the "snapshot" object alone.'
        )
    return tip


def read(document: Any, kept: Mapping[str, Any] | None = None, texts: Mapping[str, str] | None = None) -> Link:
    if not isinstance(document, dict) or document.keys() != {"schema_version", "messages"}:
        raise SnapshotError("A snapshot has exactly the keys schema_version and messages. History.load reads more.")
    version, records = document["schema_version"], document["messages"]
    if type(version) is not int or version not in (1, 2, 3):
        raise SnapshotError(f"Snapshot version {version!r} is unknown; this release reads versions 1 to 3.")
    if not isinstance(records, list):
        raise SnapshotError("A snapshot's messages must be a list.")
    tip = EMPTY
    for index, record in enumerate(records):
        try:
            tip = tip.then(read_record(record, (kept or {}).get(str(index), {}), texts))
        except MessageError as error:
            raise SnapshotError(f"Snapshot message {index}: {error}") from error
        if tip.version > version:
            limit = "only a role and non-empty text, with the system first" if version == 1 else "no images"
            raise SnapshotError(f"Snapshot message {index}: version {version} holds {limit}.")
    if tip.version < version:
        raise SnapshotError(
            f"This snapshot says version {version}, but needs less. Set schema_version to {tip.version}."
        )
    return tip


def read_record(record: Any, kept: Any, texts: Mapping[str, str] | None = None) -> Message:
    """The inverse of `Message.to_dict`, with the marks in `kept`."""
    if not isinstance(record, dict) or not {"role", "content"} <= record.keys() <= _MESSAGE_KEYS:
        raise MessageError("A message has role and content, and may have name, tool_calls, tool_call_id and images.")
    fields = dict(record) if kept == {} else record | marks.read(kept, texts)
    if "images" in record:
        try:
            fields["images"] = tuple(base64.b64decode(text, validate=True) for text in record["images"])
        except TypeError, ValueError:
            raise MessageError("Its images must be a list of base64 texts.") from None
    if "tool_calls" in record:
        calls = record["tool_calls"]
        if not isinstance(calls, list) or any(
            not isinstance(call, dict) or call.keys() != {"id", "name", "arguments"} for call in calls
        ):
            raise MessageError("Each tool call has exactly id, name and arguments.")
        fields["tool_calls"] = tuple(ToolCall(**call) for call in calls)
    return Message(**fields)
