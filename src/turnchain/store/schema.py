"""The tables, and the steps that bring an older database up to them. docs/formats.md describes both."""

from collections.abc import Callable

from sqlalchemy import Column, Connection, Integer, MetaData, String, Table, Text, insert, inspect, select, update

from turnchain.errors import StoreError

metadata = MetaData()
version = Table("turnchain_version", metadata, Column("version", Integer, nullable=False))
messages = Table(
    "turnchain_messages",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("parent", String(32), index=True),
    Column("length", Integer, nullable=False),
    Column("sha256", String(64), nullable=False, index=True),
    Column("body", Text, nullable=False),
    Column("marks", Text, nullable=False),
    Column("seal", String(64), nullable=False),
)
heads = Table(
    "turnchain_heads",
    metadata,
    Column("name", String(512), primary_key=True),
    Column("message", String(32), index=True),
    Column("updated", String(32), nullable=False),
)
# Where a name pointed before a rewind, so that deleting it removes those turns too.
former_heads = Table(
    "turnchain_former_heads",
    metadata,
    Column("name", String(512), nullable=False, index=True),
    Column("message", String(32), nullable=False, index=True),
)

# The system prompts, examples, tools and passages behind replies, each once, and the messages that need them.
inputs = Table(
    "turnchain_inputs",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("body", Text, nullable=False),
)
input_uses = Table(
    "turnchain_input_uses",
    metadata,
    Column("message", String(32), primary_key=True),
    Column("sha256", String(64), primary_key=True, index=True),
)


def _add_inputs(connection: Connection) -> None:
    metadata.create_all(connection, [inputs, input_uses])


MIGRATIONS: list[Callable[[Connection], None]] = [_add_inputs]
"""Entry n turns a version n + 1 database into version n + 2."""


def stored_version(connection: Connection) -> int | None:
    return connection.scalar(select(version.c.version)) if inspect(connection).has_table(version.name) else None


def latest_version() -> int:
    return len(MIGRATIONS) + 1


def check_known(found: int | None) -> None:
    if found and found > latest_version():
        raise StoreError(f"The store has schema version {found}, newer than this release's. Upgrade turnchain.")


def upgrade(connection: Connection) -> None:
    """Create the tables or migrate them, inside the caller's transaction."""
    found = stored_version(connection)
    if found is None:
        metadata.create_all(connection)
        connection.execute(insert(version).values(version=latest_version()))
    else:
        check_known(found)
        for migrate in MIGRATIONS[found - 1 :]:
            migrate(connection)
        connection.execute(update(version).values(version=latest_version()))
