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


def _allow_more_marks(connection: Connection) -> None:
    """No table changes. The new version number keeps away releases that would take the new marks for damage."""


MIGRATIONS: list[Callable[[Connection], None]] = [_allow_more_marks]
"""Entry n turns a version n + 1 database into version n + 2."""


def stored_version(connection: Connection) -> int | None:
    return connection.scalar(select(version.c.version)) if inspect(connection).has_table(version.name) else None


def latest_version() -> int:
    return len(MIGRATIONS) + 1


def upgrade(connection: Connection) -> None:
    """Create the tables or migrate them, inside the caller's transaction."""
    found = stored_version(connection)
    if found is None:
        metadata.create_all(connection)
        connection.execute(insert(version).values(version=latest_version()))
    elif found > latest_version():
        raise StoreError(f"The store has schema version {found}, newer than this release's. Upgrade turnchain.")
    else:
        for migrate in MIGRATIONS[found - 1 :]:
            migrate(connection)
        connection.execute(update(version).values(version=latest_version()))
