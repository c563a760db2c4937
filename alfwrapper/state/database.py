"""Opening the SQLite files of this folder, which carry their version in `user_version`."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..errors import Error
from . import files

_WAIT_SECONDS = 30


class DatabaseError(Error):
    """`is_damaged` tells bad contents from a file that is busy, or that cannot be written."""

    def __init__(self, path: str, cause: str, is_damaged: bool) -> None:
        fix = "move the file away to start an empty one" if is_damaged else "check its permissions and the free space"
        super().__init__(f"{path}: {cause}; {fix}")
        self.is_damaged = is_damaged


@contextmanager
def as_errors(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        is_environment = isinstance(error, sqlite3.OperationalError) and not str(error).startswith("no such")
        raise DatabaseError(path, str(error), not is_environment) from None


@contextmanager
def connect(path: str, version: int, schema: list[str], writing: bool, durable: bool) -> Iterator[sqlite3.Connection]:
    """One transaction. Whatever the caller has not committed is rolled back."""
    if writing and not os.path.exists(path):
        os.close(files.open_private(*os.path.split(path)))
    with as_errors(path):
        connection = sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)
    with closing(connection):
        with as_errors(path):
            connection.execute(f"PRAGMA synchronous = {'EXTRA' if durable else 'OFF'}")
            connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            if found == 0:
                for statement in (*schema, f"PRAGMA user_version = {version}"):
                    connection.execute(statement)
            elif found != version:
                raise DatabaseError(path, f"it has format {found}, and this alfwrapper reads format {version}", True)
        yield connection
