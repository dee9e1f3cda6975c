"""Store: messages never change, and a name is a head that moves."""

import builtins
import datetime
import os
from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import Connection, delete, insert, select, update

from turnchain.errors import ConflictError, IntegrityError, SettingError, UnknownConversationError
from turnchain.messages.history import History
from turnchain.store import rows, schema
from turnchain.store.database import Database, read_url
from turnchain.store.schema import former_heads, heads, messages

_REMEMBERED = 256
_HEADS = select(heads.c.name, heads.c.message, heads.c.updated, messages.c.length, messages.c.sha256).outerjoin(
    messages, messages.c.id == heads.c.message
)


@dataclass(frozen=True)
class Conversation:
    name: str
    message_count: int
    sha256: str
    updated: str


class Store:
    """`url` is a SQLite file's path, or a sqlite:// or postgresql:// URL. Threads and processes may share a store."""

    def __init__(self, url: str | os.PathLike[str] = "conversations.db") -> None:
        self._database = Database(read_url(url))
        # The latest heads seen, so that a chat loads only the rows that are new.
        self._recent: dict[str, tuple[str, History]] = {}
        with self._database.reading() as connection:
            is_current = schema.stored_version(connection) == schema.latest_version()
        if not is_current:
            with self._database.writing() as connection:
                schema.upgrade(connection)

    @property
    def url(self) -> str:
        """With any password hidden."""
        return str(self._database.url)

    def save(self, name: str, history: Any) -> History:
        """Write the messages that are new. ConflictError unless `history` starts with all that `name` holds."""
        history = History.of(history)
        with self._database.writing(_checked(name)) as connection:
            head = _head(connection, name)
            if head and head.length and history[: head.length].sha256 != head.sha256:
                raise ConflictError(
                    f"{name!r} holds {head.length} messages that this history does not start with. "
                    "Load it and add the turn again, or save under another name.",
                    history,
                )
            _move(connection, name, head, rows.write(connection, head and head.message, history, _length(head)))
        return History.of(history)

    def append(self, name: str, turn: Any) -> History:
        """Add messages after whatever `name` holds by then, in one transaction. Gives the whole history."""
        with self._database.writing(_checked(name)) as connection:
            head = _head(connection, name)
            history: History = self._load(connection, name, head) + turn
            _move(connection, name, head, rows.write(connection, head and head.message, history, _length(head)))
        return history

    def load(self, name: str, *, missing_ok: bool = False) -> History:
        """The conversation, with its receipts, pins and partial marks. With `missing_ok`, a new name gives it empty."""
        with self._database.reading() as connection:
            head = _head(connection, _checked(name)) if missing_ok else _existing(connection, name)
            return self._load(connection, name, head)

    def _load(self, connection: Connection, name: str, head: Any) -> History:
        known_id, known = self._recent.pop(name, ("", History()))
        if not head or not head.message:
            return History()
        if head.message != known_id:
            found = connection.execute(rows.select_chain(messages.c.id == head.message, len(known) + 1)).all()
            if known and (not found or found[0].parent != known_id):
                found, known = connection.execute(rows.select_chain(messages.c.id == head.message)).all(), History()
            if not found:
                raise IntegrityError(f"The last message of {name!r} is missing. Was it deleted during this load?")
            known = rows.read(found, known)
        self._recent[name] = (head.message, known)
        for oldest in builtins.list(self._recent)[:-_REMEMBERED]:
            self._recent.pop(oldest, None)
        return known

    def find(self, sha256: str) -> History:
        """The history with this hash, which may be any prefix of one that was saved, such as a receipt names."""
        if sha256 == History().sha256:
            return History()
        with self._database.reading() as connection:
            id = connection.scalar(select(messages.c.id).where(messages.c.sha256 == _checked(sha256)).limit(1))
            if not (found := connection.execute(rows.select_chain(messages.c.id == id)).all()):
                raise UnknownConversationError(f"No saved history has the hash {sha256}.")
        return rows.read(found, History())

    def list(self) -> builtins.list[Conversation]:
        with self._database.reading() as connection:
            found = connection.execute(_HEADS).all()
        empty = History().sha256
        listed = (Conversation(head.name, _length(head), head.sha256 or empty, head.updated) for head in found)
        return sorted(listed, key=lambda conversation: conversation.name)

    def fork(self, name: str, new_name: str, length: int | None = None) -> None:
        """Give a new name to the first `length` messages (by default all), without copying them."""
        with self._database.writing() as connection:
            head = _existing(connection, name)
            if _head(connection, _checked(new_name)):
                raise ConflictError(f"{new_name!r} already exists. Choose another name, or delete it first.")
            _move(connection, new_name, None, _prefix(connection, head, length))

    def rewind(self, name: str, length: int) -> None:
        """Keep the first `length` messages; a negative one counts from the end. `find` still finds the rest."""
        with self._database.writing(_checked(name)) as connection:
            head = _existing(connection, name)
            if (message := _prefix(connection, head, length)) != head.message:
                connection.execute(insert(former_heads).values(name=name, message=head.message))
                _move(connection, name, head, message)

    def delete(self, name: str) -> None:
        """Remove the name and all its text, rewound turns too, except what another conversation shares."""
        with self._database.writing() as connection:
            former = select(former_heads.c.message).where(former_heads.c.name == name)
            tips = [_existing(connection, name).message, *connection.scalars(former)]
            for table in (heads, former_heads):
                connection.execute(delete(table).where(table.c.name == name))
            rows.remove_unreachable(connection, [tip for tip in tips if tip])
        self._recent.pop(name, None)

    def verify(self, name: str | None = None) -> int:
        """Check every row of one conversation, or of all. Gives their number, or raises IntegrityError."""
        checked: set[str] = set()
        with self._database.reading() as connection:
            if name is not None:
                _existing(connection, name)
            for table in (heads, former_heads):
                query = select(table.c.name, table.c.message).where(table.c.message.is_not(None))
                for owner, tip in connection.execute(
                    query if name is None else query.where(table.c.name == name)
                ).all():
                    try:
                        if not (found := connection.execute(rows.select_chain(messages.c.id == tip)).all()):
                            raise IntegrityError("Its last message is missing.")
                        rows.read(found, History(), every_hash=True)
                    except IntegrityError as error:
                        raise IntegrityError(f"{owner!r}: {error}") from error
                    checked.update(row.id for row in found)
        return len(checked)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._database.url.render_as_string(hide_password=False),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Store({self.url!r})"


def _checked(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= 512 or not name.isprintable():
        raise SettingError("A conversation's name is printable text of 1 to 512 characters.")
    return name


def _head(connection: Connection, name: str) -> Any:
    return connection.execute(_HEADS.where(heads.c.name == name)).first()


def _existing(connection: Connection, name: str) -> Any:
    if not (head := _head(connection, _checked(name))):
        raise UnknownConversationError(f"There is no conversation named {name!r}. list() gives the names.")
    return head


def _length(head: Any) -> int:
    return (head and head.length) or 0


def _prefix(connection: Connection, head: Any, length: int | None) -> str | None:
    total = _length(head)
    length = total if length is None else length + total * (length < 0)
    if not 0 <= length <= total:
        raise SettingError(f"{head.name!r} has only {total} messages.")
    chain = rows.ancestry(messages.c.id == head.message, length)
    return connection.scalar(select(chain.c.id).where(chain.c.length == length)) if length else None


def _move(connection: Connection, name: str, head: Any, message: str | None) -> None:
    values = {"message": message, "updated": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")}
    change = update(heads).where(heads.c.name == name) if head else insert(heads).values(name=name)
    connection.execute(change.values(values))
