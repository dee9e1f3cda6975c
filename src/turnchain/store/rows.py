"""Messages as rows. Each row points to the one before it, so forks share their opening."""

import uuid
from collections.abc import Sequence
from typing import Any

from sqlalchemy import CTE, ColumnElement, Connection, Select, delete, insert, select

from turnchain.errors import IntegrityError
from turnchain.messages import canonical, snapshot
from turnchain.messages.history import History
from turnchain.store.schema import former_heads, heads, messages

_BATCH = 5000


def _seal(id: str, parent: str | None, length: int, sha256: str, body: str, marks: str) -> str:
    """Covers what the history's hash leaves out: the marks, and the row's place."""
    return canonical.digest("\n".join(map(str, (id, parent, length, sha256, body, marks))))


def ancestry(start: ColumnElement[bool], since: int = 0) -> CTE:
    """The rows that match `start` and those before them, down to length `since`."""
    columns = (messages.c.id, messages.c.parent, messages.c.length)
    chain = select(*columns).where(start).cte(recursive=True)
    # Requiring a shorter parent also ends the walk if an edit has made a loop.
    step = (messages.c.id == chain.c.parent) & (messages.c.length < chain.c.length)
    return chain.union(select(*columns).join(chain, step).where(chain.c.length > since))


def select_chain(start: ColumnElement[bool], since: int = 0) -> Select[Any]:
    chain = ancestry(start, since)
    return select(messages).where(messages.c.id.in_(select(chain.c.id))).order_by(messages.c.length)


def write(connection: Connection, parent: str | None, history: History, start: int) -> str | None:
    """Insert the messages from `start` on, and give the last one's id."""
    links = []
    for link in history.tip.back():
        if link.length <= start:
            break
        links.append(link)
    rows = []
    for link in reversed(links):
        body, marks = link.message.to_json(), canonical.dumps(link.message.marks())
        row: dict[str, Any] = {"id": uuid.uuid4().hex, "parent": parent, "length": link.length}
        row |= {"sha256": link.sha256(), "body": body, "marks": marks}
        rows.append(row | {"seal": _seal(**row)})
        parent = row["id"]
    if rows:
        connection.execute(insert(messages), rows)
    return parent


def read(rows: Sequence[Any], opening: History, *, every_hash: bool = False) -> History:
    """`opening` followed by `rows`, which are checked against their seals and the last one's hash."""
    tip = opening.tip
    for row in rows:
        id, parent, length, sha256, body, marks, seal = row
        try:
            if length != tip.length + 1:
                raise ValueError("a row before it is missing")
            if seal != _seal(id, parent, length, sha256, body, marks):
                raise ValueError("it does not match its seal")
            tip = tip.then(snapshot.read_record(canonical.parse(body), {} if marks == "{}" else canonical.parse(marks)))
            if (every_hash or row is rows[-1]) and tip.sha256() != sha256:
                raise ValueError("it, or a row before it, does not match the history's hash")
        except ValueError as error:
            raise IntegrityError(f"Stored message {length - 1} was changed outside turnchain: {error}.") from error
    return History.at(tip)


def remove_unreachable(connection: Connection, tips: list[str]) -> None:
    """Delete `tips` and the rows before them, except those that another conversation still leads to."""
    chain = ancestry(messages.c.id.in_(tips))
    parents: dict[str, str | None] = {id: parent for id, parent, _ in connection.execute(select(chain))}
    inside = select(chain.c.id)
    children = connection.execute(select(messages.c.id, messages.c.parent).where(messages.c.parent.in_(inside)))
    needed = [parent for id, parent in children if id not in parents]
    for table in (heads, former_heads):
        needed += connection.scalars(select(table.c.message).where(table.c.message.in_(inside)))
    for id in needed:
        while id in parents:
            id = parents.pop(id)
    doomed = list(parents)
    for start in range(0, len(doomed), _BATCH):
        connection.execute(delete(messages).where(messages.c.id.in_(doomed[start : start + _BATCH])))
