"""Transactions on SQLite files, which carry their version in `user_version`."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import Error
from ...files import ownership
from .. import files

_WAIT_SECONDS = 30


class DatabaseError(Error):
    """`is_damaged` tells bad contents from a file that is busy, or that cannot be written."""

    def __init__(self, path: str, cause: str, is_damaged: bool) -> None:
        fix = "move the file away to start an empty one" if is_damaged else "check its permissions and the free space"
        super().__init__(f"{path}: {cause}; {fix}")
        self.is_damaged = is_damaged


@contextmanager
def _as_errors(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        is_environment = isinstance(error, sqlite3.OperationalError) and not str(error).startswith("no such")
        raise DatabaseError(path, str(error), not is_environment) from None


class Transaction:
    """Whatever is not committed before close() is rolled back."""

    def __init__(self, path: str, version: int, schema: list[str], writing: bool, durable: bool) -> None:
        self.path = path
        if writing and not os.path.exists(path):
            os.close(files.open_private(*os.path.split(path)))
        with _as_errors(path):
            self._connection = sqlite3.connect(
                ownership.require_roots(path), timeout=_WAIT_SECONDS, isolation_level=None
            )
        try:
            self.rows(f"PRAGMA synchronous = {'EXTRA' if durable else 'OFF'}")
            self.rows("BEGIN IMMEDIATE" if writing else "BEGIN")
            ((found,),) = self.rows("PRAGMA user_version")
            if found not in (0, version):
                raise DatabaseError(path, f"it has format {found}, and this alfwrapper reads format {version}", True)
            if found == 0:
                if not writing:  # A reader may lack the right to write, and an empty file has nothing to read.
                    self.close()
                    self._connection = sqlite3.connect(":memory:")
                for statement in (*schema, f"PRAGMA user_version = {version}"):
                    self.rows(statement)
        except BaseException:
            self.close()
            raise

    def rows(self, statement: str, *values: object) -> list[Any]:
        with _as_errors(self.path):
            return self._connection.execute(statement, values).fetchall()

    def for_each(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        with _as_errors(self.path):
            self._connection.executemany(statement, rows)

    def commit(self) -> None:
        self.rows("COMMIT")

    def close(self) -> None:
        self._connection.close()
