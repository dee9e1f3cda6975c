"""Finds the conversations in a file, whatever wrote it. Files are data: nothing they name is imported or run."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnchain.errors import ImageError, LimitError, MessageError, SnapshotError
from turnchain.messages import canonical, snapshot
from turnchain.messages.chain import EMPTY, Link
from turnchain.messages.convert import message_fields, read_message
from turnchain.messages.message import Message

_NEXT_VALUE = re.compile(r"\S")


def _documents(data: str | bytes) -> Iterator[Any]:
    """Each JSON value in turn, which covers both a JSON file and JSON Lines."""
    snapshot.check_size(len(data))
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        end = 0
        while found := _NEXT_VALUE.search(text, end):
            document, end = canonical.loads(text, found.start())
            yield document
    except UnicodeDecodeError as error:
        raise SnapshotError(f"Byte {error.start} is not valid {error.encoding}. Save the file as UTF-8.") from error
    except LimitError:
        raise
    except ValueError as error:
        raise SnapshotError(f"Not valid JSON: {error}.") from error


def single_document(data: str | bytes) -> Any:
    documents = list(_documents(data))
    if len(documents) != 1:
        raise SnapshotError(f"A snapshot is one JSON object, but this text holds {len(documents)} values.")
    return documents[0]


def load(path: str | os.PathLike[str], choice: str | int | None) -> Link:
    with open(path, "rb") as file:
        snapshot.check_size(size := os.fstat(file.fileno()).st_size)
        # A pipe has no size.
        data = file.read((size or snapshot.MAX_BYTES) + 1)
    try:
        return _read(_choose(_conversations(list(_documents(data))), choice))
    except SnapshotError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from error


def is_ours(path: str | os.PathLike[str]) -> bool:
    """Whether `save` would leave the file in the format that it has."""
    documents = list(_documents(Path(path).read_bytes()))
    return len(documents) == 1 and isinstance(documents[0], dict) and "turnchain_file" in documents[0]


def _conversations(documents: list[Any]) -> dict[str, Any]:
    if not documents:
        raise SnapshotError("The file is empty.")
    document = documents[0] if len(documents) == 1 and message_fields(documents[0]) is None else documents
    if isinstance(document, list):
        if not document or any(message_fields(item) is not None for item in document):
            return {"0": document}
        return {str(number): item for number, item in enumerate(document)}
    store = document.get("chat_store", document) if isinstance(document, dict) else None
    if isinstance(store, dict) and isinstance(store.get("store"), dict):
        return dict(store["store"]) or {"0": []}
    return {"0": document}


def _choose(conversations: dict[str, Any], choice: str | int | None) -> Any:
    keys = list(conversations)
    if choice is None and len(keys) == 1:
        return conversations[keys[0]]
    if choice is not None and str(choice) in conversations:
        return conversations[str(choice)]
    if isinstance(choice, int) and 0 <= choice < len(keys):
        return conversations[keys[choice]]
    listed = ", ".join(map(repr, keys[:10])) + (", ..." if len(keys) > 10 else "")
    problem = f"It holds {len(keys)} conversations" if choice is None else f"It has no conversation {choice!r}"
    raise SnapshotError(f"{problem}. Choose one with conversation= (--conversation): {listed}.")


def _read(conversation: Any) -> Link:
    tip = EMPTY
    if isinstance(conversation, dict):
        if "turnchain_file" in conversation:
            return snapshot.read_with_marks(conversation)
        if "schema_version" in conversation:
            return snapshot.read(conversation)
        # An OpenAI batch line holds its request under "body", and a dumped LangChain value under "kwargs".
        body = next(
            (conversation[k] for k in ("body", "kwargs") if isinstance(conversation.get(k), dict)), conversation
        )
        system = body.get("system") or body.get("system_prompt")
        conversation = body.get("messages", body.get("conversations"))
        if system and isinstance(conversation, list):
            conversation = [("system", system), *conversation]
    if not isinstance(conversation, list):
        raise SnapshotError("It holds no list of messages. docs/formats.md lists the formats that load.")
    for index, item in enumerate(conversation):
        try:
            tip = tip.then(_message(item))
        except (MessageError, ImageError) as error:
            raise SnapshotError(f"Message {index}: {error}") from error
    return tip


def _message(item: Any) -> Message:
    if (fields := message_fields(item)) is None:
        raise MessageError("It has no known role with content.")
    return read_message(fields)


def write_atomically(path: str | os.PathLike[str], *parts: bytes | memoryview, durable: bool = True) -> None:
    """Replace `path` whole or not at all. A new file is private to the user; an old one keeps its mode."""
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".turnchain-") as folder:
        draft = Path(folder, target.name)
        draft.touch(0o600)
        with draft.open("wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
