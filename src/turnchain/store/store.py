"""Store: messages never change, and a name is a head that moves."""

import asyncio
import builtins
import datetime
import os
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self

from sqlalchemy import Connection, delete, insert, select, union, update

from turnchain.errors import ConflictError, IntegrityError, SettingError, StoreError, UnknownConversationError
from turnchain.messages import commits
from turnchain.messages.history import History
from turnchain.messages.kinds import Messages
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


def _awaitable[**P, T](method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(method)
    async def in_a_thread(*arguments: P.args, **options: P.kwargs) -> T:
        return await asyncio.to_thread(method, *arguments, **options)

    return in_a_thread


class Store:
    """`url` is a SQLite file's path, or a sqlite:// or postgresql:// URL. Threads and processes may share a store.

    Each method has a twin for tasks, such as `aload`.
    """

    def __init__(self, url: str | os.PathLike[str] = "conversations.db", *, read_only: bool = False) -> None:
        """With `read_only`, the store must exist, and nothing is created, upgraded or changed."""
        self._database = Database(read_url(url), read_only=read_only)
        # The latest heads seen, so that a chat loads only the rows that are new.
        self._recent: dict[str, tuple[str, History]] = {}
        with self._database.reading() as connection:
            version = schema.stored_version(connection)
        if read_only and version is None:
            raise StoreError(f"{self.url} is not a turnchain store.")
        if not read_only and version != schema.latest_version():
            with self._database.writing() as connection:
                schema.upgrade(connection)
        schema.check_known(version)

    @property
    def url(self) -> str:
        """Without any password."""
        return self._database.public_url

    def commit(self, name: str, history: History, requests: Sequence[History] = ()) -> History:
        """Add all that `history` has gained since it was loaded, in one transaction, and give the whole conversation.

        Whatever was put before the loaded part is kept only for replay. ConflictError if `name` has changed meanwhile.
        """
        with self._database.writing(_checked(name)) as connection:
            head = _head(connection, name)
            whole = commits.committed(name, self._load(connection, name, head), History.of(history), requests)
            _move(connection, name, head, rows.write(connection, head and head.message, whole, _length(head)))
        return whole

    def save(self, name: str, history: Messages) -> History:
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
        return History.of(history).as_loaded(name)

    def append(self, name: str, turn: Messages) -> History:
        """Add messages after whatever `name` holds by then, in one transaction. Gives the whole history."""
        with self._database.writing(_checked(name)) as connection:
            head = _head(connection, name)
            history: History = self._load(connection, name, head) + turn
            _move(connection, name, head, rows.write(connection, head and head.message, history, _length(head)))
        return history.as_loaded(name)

    def load(self, name: str, *, missing_ok: bool = False) -> History:
        """The conversation, with its receipts, pins and partial marks. With `missing_ok`, a new name gives it empty."""
        with self._database.reading() as connection:
            head = _head(connection, _checked(name)) if missing_ok else _existing(connection, name)
            return self._load(connection, name, head).as_loaded(name)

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
            known = rows.read(connection, found, known)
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
            return rows.read(connection, found, History())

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
        with self._database.reading() as connection:
            if name is not None:
                _existing(connection, name)
            queries = [select(table.c.message).where(table.c.message.is_not(None)) for table in (heads, former_heads)]
            if name is not None:
                queries = [query.filter_by(name=name) for query in queries]
            tips = union(*queries)
            wanted = connection.scalars(tips).all()
            found = connection.execute(rows.select_chain(messages.c.id.in_(tips))).all()
            if set(wanted) - {row.id for row in found}:
                raise IntegrityError("A conversation's last message is missing.")
            rows.check(connection, found)
        return len(found)

    asave = _awaitable(save)
    acommit = _awaitable(commit)
    aappend = _awaitable(append)
    aload = _awaitable(load)
    afind = _awaitable(find)
    alist = _awaitable(list)
    afork = _awaitable(fork)
    arewind = _awaitable(rewind)
    adelete = _awaitable(delete)
    averify = _awaitable(verify)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        url = self._database.url.render_as_string(hide_password=False)
        return partial(Store, read_only=self._database.read_only), (url,)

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
    if length is not None and type(length) is not int:
        raise SettingError(f"A length is a whole number of messages, not {length!r}.")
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
