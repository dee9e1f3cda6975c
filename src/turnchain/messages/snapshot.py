"""The snapshot format, and the saved file that wraps one. docs/formats.md defines both."""

from collections.abc import Mapping
from typing import Any

from turnchain.errors import EditedFileError, LimitError, MessageError, SnapshotError
from turnchain.messages import canonical
from turnchain.messages.chain import EMPTY, Link, snapshot_opening
from turnchain.messages.message import InvalidCall, Message, ToolCall
from turnchain.messages.receipt import Receipt

MAX_BYTES = 256 * 2**20
_PORTABLE_MESSAGES, _PORTABLE_CHARACTERS, _PORTABLE_BYTES = 128, 262_144, 2**20
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id"}
_FIRST_MARK_TYPES = {"pinned": bool, "partial": bool, "receipt": dict}
_MARK_TYPES = _FIRST_MARK_TYPES | {"invalid_calls": list, "thinking": str}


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
            "tool calls, names, empty text or a later system message": tip.version != 1,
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
    marks = {str(index): found for index, message in enumerate(tip.since(0)) if (found := message.marks())}
    # Version 2 is used only when version 1 cannot hold the marks.
    version = 1 if all(found.keys() <= _FIRST_MARK_TYPES.keys() for found in marks.values()) else 2
    data = (
        f'{{"turnchain_file":{version},"sha256":"{tip.sha256()}",'
        f'"snapshot":{write(tip)},"marks":{canonical.dumps(marks)}}}\n'
    ).encode()
    check_size(len(data))
    return data


def read_with_marks(document: Mapping[str, Any]) -> Link:
    if document["turnchain_file"] not in (1, 2):
        raise SnapshotError(f"File version {document['turnchain_file']!r} is unknown. Upgrade turnchain to read it.")
    marks = document.get("marks")
    if not isinstance(marks, dict):
        raise SnapshotError("The file's marks must be an object.")
    tip = read(document.get("snapshot"), marks)
    if not all(key.isdecimal() and int(key) < tip.length for key in marks):
        raise SnapshotError("The file has marks for messages that it does not hold.")
    if tip.sha256() != document.get("sha256"):
        raise EditedFileError(
            "The messages do not match the file's sha256: they were edited after saving. "
            'To accept the edit, load the "snapshot" object alone.'
        )
    return tip


def read(document: Any, marks: Mapping[str, Any] | None = None) -> Link:
    if not isinstance(document, dict) or document.keys() != {"schema_version", "messages"}:
        raise SnapshotError("A snapshot has exactly the keys schema_version and messages. History.load reads more.")
    version, records = document["schema_version"], document["messages"]
    if type(version) is not int or version not in (1, 2):
        raise SnapshotError(f"Snapshot version {version!r} is unknown; this release reads versions 1 and 2.")
    if not isinstance(records, list):
        raise SnapshotError("A snapshot's messages must be a list.")
    tip = EMPTY
    for index, record in enumerate(records):
        try:
            tip = tip.then(read_record(record, (marks or {}).get(str(index), {})))
        except MessageError as error:
            raise SnapshotError(f"Snapshot message {index}: {error}") from error
        if tip.version > version:
            raise SnapshotError(
                f"Snapshot message {index}: version 1 holds only a role and non-empty text, with the system first."
            )
    if tip.version < version:
        raise SnapshotError("This snapshot says version 2 but holds only plain text. Set schema_version to 1.")
    return tip


def read_record(record: Any, marks: Any) -> Message:
    """The inverse of `Message.to_dict` and `Message.marks`."""
    if not isinstance(record, dict) or not {"role", "content"} <= record.keys() <= _MESSAGE_KEYS:
        raise MessageError("A message has role and content, and may have name, tool_calls and tool_call_id.")
    if not isinstance(marks, dict) or any(type(value) is not _MARK_TYPES.get(key) for key, value in marks.items()):
        raise MessageError(f"Its marks may only be {', '.join(_MARK_TYPES)}.")
    fields = {**record, **marks}
    if "receipt" in marks:
        fields["receipt"] = Receipt.of(marks["receipt"])
    try:
        fields["invalid_calls"] = tuple(InvalidCall(**call) for call in marks.get("invalid_calls", ()))
    except TypeError:
        raise MessageError("Each invalid call has exactly name, text, error and id.") from None
    if "tool_calls" in record:
        calls = record["tool_calls"]
        if not isinstance(calls, list) or any(
            not isinstance(call, dict) or call.keys() != {"id", "name", "arguments"} for call in calls
        ):
            raise MessageError("Each tool call has exactly id, name and arguments.")
        fields["tool_calls"] = tuple(ToolCall(**call) for call in calls)
    return Message(**fields)
