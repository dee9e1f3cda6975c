"""Messages as rows. Each row points to the one before it, so forks share their opening."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import CTE, ColumnElement, Connection, Select, delete, exists, insert, select
from sqlalchemy.dialects import postgresql, sqlite

from turnchain.errors import IntegrityError
from turnchain.messages import canonical, marks, snapshot
from turnchain.messages.chain import EMPTY, Link
from turnchain.messages.history import History
from turnchain.store.schema import former_heads, heads, input_uses, inputs, messages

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
    rows, uses, texts = [], [], dict[str, str]()
    for link in reversed(links):
        kept = marks.to_keep(link, texts)
        row: dict[str, Any] = {"id": uuid.uuid4().hex, "parent": parent, "length": link.length}
        row |= {"sha256": link.sha256(), "body": link.message.to_json(), "marks": canonical.dumps(kept)}
        rows.append(row | {"seal": _seal(**row)})
        parent = row["id"]
        uses += [{"message": parent, "sha256": sha256} for sha256 in {pair[1] for pair in kept.get("inputs", ())}]
    if rows:
        connection.execute(insert(messages), rows)
    if texts:
        dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
        # In one order, so that two writers of the same inputs cannot wait for each other.
        bodies = [{"sha256": sha256, "body": body} for sha256, body in sorted(texts.items())]
        connection.execute(dialect.insert(inputs).on_conflict_do_nothing(), bodies)
        connection.execute(insert(input_uses), uses)
    return parent


def read(connection: Connection, rows: Sequence[Any], opening: History) -> History:
    """`opening` followed by `rows`, which are checked against their seals and the last one's hash."""
    tip, texts = opening.tip, _texts(connection, rows)
    for row in rows:
        tip = _linked(tip, row, texts, check_hash=row is rows[-1])
    return History.at(tip)


def check(connection: Connection, rows: Sequence[Any]) -> None:
    """Check each row once, however many conversations share it. `rows` are in order of length."""
    links, texts = dict[str | None, Link](), _texts(connection, rows)
    for row in rows:
        links[row.id] = _linked(links.get(row.parent, EMPTY), row, texts, check_hash=True)


def _linked(parent: Link, row: Any, texts: dict[str, str], *, check_hash: bool) -> Link:
    id, parent_id, length, sha256, body, kept, seal = row
    try:
        if length != parent.length + 1:
            raise ValueError("a row before it is missing")
        if seal != _seal(id, parent_id, length, sha256, body, kept):
            raise ValueError("it does not match its seal")
        link = parent.then(
            snapshot.read_record(canonical.parse(body), {} if kept == "{}" else canonical.parse(kept), texts)
        )
        if check_hash and link.sha256() != sha256:
            raise ValueError("it, or a row before it, does not match the history's hash")
    except ValueError as error:
        raise IntegrityError(f"Stored message {length - 1} was changed outside turnchain: {error}.") from error
    return link


def _texts(connection: Connection, rows: Sequence[Any]) -> dict[str, str]:
    """The inputs that `rows` need, by hash."""
    needed: set[str] = set()
    for ids in _batches([row.id for row in rows if '"inputs":[[' in row.marks]):
        needed.update(connection.scalars(select(input_uses.c.sha256).where(input_uses.c.message.in_(ids)).distinct()))
    texts: dict[str, str] = {}
    for hashes in _batches(list(needed)):
        texts |= {row.sha256: row.body for row in connection.execute(select(inputs).where(inputs.c.sha256.in_(hashes)))}
    if changed := marks.first_changed(texts):
        raise IntegrityError(f"The stored input {changed} was changed outside turnchain.")
    return texts


def _batches(items: list[str]) -> Iterator[list[str]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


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
    for ids in _batches(list(parents)):
        used = list(connection.scalars(select(input_uses.c.sha256).where(input_uses.c.message.in_(ids)).distinct()))
        connection.execute(delete(messages).where(messages.c.id.in_(ids)))
        connection.execute(delete(input_uses).where(input_uses.c.message.in_(ids)))
        for hashes in _batches(used):
            is_needed = exists().where(input_uses.c.sha256 == inputs.c.sha256)
            connection.execute(delete(inputs).where(inputs.c.sha256.in_(hashes), ~is_needed))
