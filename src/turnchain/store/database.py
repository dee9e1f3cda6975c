"""Connections and transactions: all that differs between SQLite and PostgreSQL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.pool import QueuePool

from turnchain.errors import SettingError, StoreError

_WAIT_SECONDS = 60


def read_url(target: str | os.PathLike[str]) -> URL:
    text = os.fspath(target)
    try:
        url = make_url(text) if "://" in text else URL.create("sqlite", database=text)
    except ArgumentError, ValueError:
        raise SettingError(
            "The store's URL cannot be read. Give a file's path, or postgresql://user@host/name."
        ) from None
    if url.password == "***":
        # So the first release wrote a password that it had left out.
        url = url._replace(password=None)
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise SettingError(f"The store runs on SQLite and PostgreSQL, not on {url.drivername}.")
    if url.get_backend_name() == "sqlite" and not (url.database or "").strip():
        raise SettingError('The store has no path. Give one, or ":memory:" for a store that ends with the process.')
    if url.get_backend_name() == "sqlite" and url.database != ":memory:":
        return url.set(database=str(Path(str(url.database)).expanduser().absolute()))
    return url


class Database:
    def __init__(self, url: URL, *, read_only: bool) -> None:
        self.url, self.read_only, self._sqlite = url, read_only, url.get_backend_name() == "sqlite"
        secrets = [key for key in url.query if "password" in key.lower() or "secret" in key.lower()]
        self.public_url = str(url._replace(password=None).difference_update_query(secrets))
        options: dict[str, Any] = {"pool_pre_ping": True}
        if self._sqlite:
            options = {"connect_args": {"timeout": _WAIT_SECONDS, "isolation_level": None, "check_same_thread": False}}
            if url.database == ":memory:":
                # Each connection would be a database of its own.
                options |= {"poolclass": QueuePool, "pool_size": 1, "max_overflow": 0}
            elif read_only:
                url = url.set(database=Path(str(url.database)).as_uri(), query={"mode": "ro", "uri": "true"})
            else:
                try:
                    if not (path := Path(str(url.database))).exists():
                        path.touch(0o600)
                except OSError as error:
                    raise StoreError(f"Cannot create the store: {error}.") from error
        # Parameters hold conversation text, which must not reach error messages and logs.
        self._engine = create_engine(url, hide_parameters=True, **options)
        self._process = os.getpid()
        if self._sqlite:
            event.listen(self._engine, "connect", _configure_sqlite)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        if self._process != os.getpid():
            # A forked child must not speak over its parent's connections.
            self._engine.dispose(close=False)
            self._process = os.getpid()
        try:
            with self._engine.connect() as connection:
                yield connection
        except SQLAlchemyError as error:
            raise StoreError(f"The store at {self.public_url} failed: {getattr(error, 'orig', error)}") from error

    @contextmanager
    def writing(self, name: str | None = None) -> Iterator[Connection]:
        """A transaction that excludes other writers of `name`, or, with no name, all other writers."""
        if self.read_only:
            raise StoreError("This store was opened with read_only=True.")
        with self.reading() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif name is None:
                connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('turnchain'), 0)")
            else:
                connection.exec_driver_sql(
                    "SELECT pg_advisory_xact_lock_shared(hashtext('turnchain'), 0),"
                    " pg_advisory_xact_lock(hashtext('turnchain names'), hashtext(%s))",
                    (name,),
                )
            yield connection
            connection.commit()

    def close(self) -> None:
        self._engine.dispose()


def _configure_sqlite(connection: Any, _: Any) -> None:
    # The default rollback journal is kept: it is gone after each commit, so deleted text survives nowhere.
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute("PRAGMA synchronous = EXTRA")
