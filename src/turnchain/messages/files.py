"""Finds the conversations in a file, whatever wrote it. Files are data: nothing they name is imported or run."""

import io
import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnchain.errors import ImageError, LimitError, MessageError, SnapshotError
from turnchain.messages import canonical, readers, snapshot
from turnchain.messages.chain import EMPTY, Link
from turnchain.messages.convert import message_fields, read_message
from turnchain.messages.message import Message
from turnchain.messages.readers import sharegpt

_NEXT_VALUE = re.compile(r"\S")
_ZIP, _EXPORTED = b"PK\x03\x04", re.compile(r"(.*/)?conversations(-\d+)?\.json")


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
        documents = _exported(data) if data.startswith(_ZIP) else list(_documents(data))
        return _read(_choose(_conversations(documents), choice))
    except SnapshotError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from error
    except (MessageError, ImageError) as error:
        raise SnapshotError(f"{os.fspath(path)}: {error}") from error


def _exported(data: bytes) -> list[Any]:
    """ChatGPT and Claude send their exports as a ZIP archive."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = sorted(filter(_EXPORTED.fullmatch, archive.namelist()))
            snapshot.check_size(sum(archive.getinfo(name).file_size for name in names))
            lists = [single_document(archive.read(name)) for name in names]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SnapshotError(f"The ZIP archive cannot be read: {error}.") from error
    if not lists or not all(isinstance(one, list) for one in lists):
        raise SnapshotError("The ZIP archive holds no conversations.json with a list of conversations.")
    return [[conversation for one in lists for conversation in one]]


def is_ours(path: str | os.PathLike[str]) -> bool:
    """Whether `save` would leave the file in the format that it has."""
    data = Path(path).read_bytes()
    documents = [] if data.startswith(_ZIP) else list(_documents(data))
    return len(documents) == 1 and isinstance(documents[0], dict) and "turnchain_file" in documents[0]


def _conversations(documents: list[Any]) -> dict[str, Any]:
    if not documents:
        raise SnapshotError("The file is empty.")
    document = documents[0] if len(documents) == 1 and message_fields(documents[0]) is None else documents
    if isinstance(document, list):
        if not document or any(message_fields(item) is not None or sharegpt.is_turn(item) for item in document):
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
    titles = {key: readers.title_of(conversation) for key, conversation in conversations.items()}
    titled = [key for key in keys if choice is not None and titles[key] == choice]
    if len(titled) == 1:
        return conversations[titled[0]]
    if titled:
        keys, problem = titled, f"It holds {len(titled)} conversations titled {choice!r}"
    else:
        problem = f"It holds {len(keys)} conversations" if choice is None else f"It has no conversation {choice!r}"
    shown = (f"{key} {titles[key]!r}" if titles[key] else repr(key) for key in keys[:10])
    listed = ", ".join(shown) + (", ..." if len(keys) > 10 else "")
    raise SnapshotError(f"{problem}. Choose one with conversation= (--conversation): {listed}.")


def _read(conversation: Any) -> Link:
    tip = EMPTY
    if isinstance(conversation, dict):
        if "turnchain_file" in conversation:
            return snapshot.read_with_marks(conversation)
        if "schema_version" in conversation:
            return snapshot.read(conversation)
    for index, item in enumerate(readers.messages_in(conversation)):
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
