"""The one database: kept entries, the ledgers of running filters, and reloads that failed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from ...errors import Error
from ...files import storage

if TYPE_CHECKING:
    from sqlite3 import Connection

_NAME = "kept-entries.sqlite"
_WAIT_SECONDS = 30
# What each version adds. A file has its version in `user_version`.
_VERSIONS = [
    [
        "CREATE TABLE filters (id INTEGER PRIMARY KEY, unit TEXT, name TEXT, namespace TEXT,"
        " UNIQUE (unit, name, namespace))",
        "CREATE TABLE names (alias TEXT, filter INT, PRIMARY KEY (alias, filter)) WITHOUT ROWID",
        # Times are nanoseconds since 1970.
        "CREATE TABLE claims (filter INT, target BLOB, listing INT, tag TEXT, made INT, expires INT,"
        " PRIMARY KEY (filter, target, listing, tag)) WITHOUT ROWID",
        "CREATE INDEX by_expiry ON claims (expires)",
    ],
    [
        "CREATE TABLE ledgers (id INTEGER PRIMARY KEY, name TEXT UNIQUE, filter TEXT, stamp INT, prefixes INT)",
        # `claims` is JSON, and `until` is the end of the longest one, on the filters' clock.
        "CREATE TABLE entries (ledger INT, target BLOB, until INT, claims TEXT, PRIMARY KEY (ledger, target))"
        " WITHOUT ROWID",
        "CREATE INDEX by_end ON entries (ledger, until)",
        "CREATE TABLE failures (name TEXT PRIMARY KEY, rules TEXT, time REAL, cause TEXT)",
    ],
]


class Unusable(Error):
    """The file is damaged, cannot be written, or is of a later version."""


def boot_id() -> str:
    """The kernel's ids start again at each boot. Empty where ProcSubset= hides it."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def exists() -> bool:
    return os.path.exists(storage.state_path(_NAME))


def damaged(path: str, cause: str) -> Error:
    return Unusable(f"{path}: {cause}; move the file away to start an empty one")


class Database:
    """A transaction. Its methods raise Unusable."""

    def __init__(self, path: str, connection: Connection, is_on_disk: bool = True) -> None:
        self.path, self._connection, self.is_on_disk = path, connection, is_on_disk

    def rows(self, statement: str, *values: object) -> list[Any]:
        with _as_errors(self.path):
            return self._connection.execute(statement, values).fetchall()

    def for_each(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        with _as_errors(self.path):
            self._connection.executemany(statement, rows)

    def commit(self) -> None:
        self.rows("COMMIT")

    def _begin(self, writing: bool) -> None:
        """A reader may lack the right to write, so it gets empty stand-ins for the tables that the file lacks."""
        self.rows("PRAGMA temp_store = MEMORY")
        self.rows("BEGIN IMMEDIATE" if writing else "BEGIN")
        ((found,),) = self.rows("PRAGMA user_version")
        if found > len(_VERSIONS):
            raise Unusable(storage.LaterVersion(self.path, found))
        for statement in (statement for added in _VERSIONS[found:] for statement in added):
            self.rows(statement if writing else statement.replace("CREATE TABLE", "CREATE TEMP TABLE"))
        if writing and found < len(_VERSIONS):
            self.rows(f"PRAGMA user_version = {len(_VERSIONS)}")


@contextmanager
def _as_errors(path: str) -> Iterator[None]:
    import sqlite3

    try:
        yield
    except sqlite3.Error as error:
        if isinstance(error, sqlite3.OperationalError) and not str(error).startswith("no such"):
            raise Unusable(f"{path}: {error}; check its permissions and the free space") from None
        raise damaged(path, str(error)) from None


def connect(path: str) -> Connection:
    import sqlite3

    with _as_errors(path):
        return sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False)


@contextmanager
def on_disk(writing: bool = False) -> Iterator[Database]:
    """What is not committed inside the block is rolled back. For a reader, a missing file is an empty one."""
    try:
        if not os.path.exists(path := storage.state_path(_NAME, writing)) and writing:
            os.close(storage.open_private(path))
    except Error as error:
        raise Unusable(error) from None
    connection = connect(path if os.path.exists(path) else ":memory:")
    try:
        database = Database(path, connection)
        database.rows("PRAGMA synchronous = EXTRA")
        database._begin(writing)
        yield database
    finally:
        connection.close()


@cache
def _memory(pid: int) -> tuple[Any, Connection]:
    from threading import Lock

    return Lock(), connect(":memory:")


@contextmanager
def in_memory() -> Iterator[Database]:
    """In place of a file that cannot be written. It lasts as long as the process."""
    lock, connection = _memory(os.getpid())
    with lock:
        try:
            database = Database("memory", connection, is_on_disk=False)
            database._begin(writing=True)
            yield database
        finally:
            connection.rollback()
