"""The file of kept entries. It has wall-clock times, because the filters' clock starts again at each boot."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ...addresses.ports import SLOTS
from ...bpf.kernel_filter import now
from ...rules.model import ALLOW, DENY
from ..live import Target
from . import database, kept
from .claims import PERMANENT, Claim, Claims, pack, unpack
from .kept import Identity

VERSION = 1
_SCHEMA = [
    "CREATE TABLE filters (id INTEGER PRIMARY KEY, unit TEXT, name TEXT, namespace TEXT,"
    " UNIQUE (unit, name, namespace))",
    "CREATE TABLE names (alias TEXT, filter INT, PRIMARY KEY (alias, filter)) WITHOUT ROWID",
    # Times are nanoseconds since 1970.
    "CREATE TABLE claims (filter INT, target BLOB, listing INT, tag TEXT, made INT, expires INT,"
    " PRIMARY KEY (filter, target, listing, tag)) WITHOUT ROWID",
    "CREATE INDEX by_expiry ON claims (expires)",
]
_FILTER = "(SELECT id FROM filters WHERE (unit, name, namespace) = (?, ?, ?))"
_SWEEP = 64  # Expired rows that one change removes, besides one for each row that it adds.


class Store(database.Transaction):
    def __init__(self, writing: bool) -> None:
        super().__init__(kept.path(), VERSION, _SCHEMA, writing, durable=True)

    def read(self, owner: Identity, targets: Iterable[Target] | None = None) -> Claims:
        query = f"SELECT target, listing, tag, made, expires FROM claims WHERE filter = {_FILTER}"
        if targets is None:
            rows = self.rows(query, *owner.key)
        else:
            rows = [row for each in targets for row in self.rows(f"{query} AND target = ?", *owner.key, pack(each))]
        wall, clock = time.time_ns(), now()
        found: Claims = {}
        try:
            for target, listing, tag, made, expires in rows:
                if listing not in (ALLOW, DENY):
                    raise ValueError(listing)
                # A machine can boot with its clock far behind. That must not make an entry longer than it ever was.
                until = PERMANENT if expires == PERMANENT else clock + int(expires - max(wall, made))
                if until > clock:
                    found.setdefault(unpack(target), []).append(Claim(listing, str(tag), True, until))
        except (ValueError, TypeError, LookupError):
            raise database.DatabaseError(self.path, "an entry is damaged", True) from None
        return found

    def named(self, name: str) -> list[Identity]:
        """The filters that have had kept entries under this name or unit."""
        if not name.isprintable():
            return []
        query = "SELECT unit, name, namespace FROM names JOIN filters ON id = filter WHERE alias = ?"
        return [Identity(*row) for row in self.rows(f"{query} AND namespace IN ('', ?)", name, kept.namespace())]

    def register(self, owner: Identity) -> None:
        self.rows("INSERT OR IGNORE INTO filters VALUES (NULL, ?, ?, ?)", *owner.key)
        self.for_each(
            f"INSERT OR IGNORE INTO names VALUES (?, {_FILTER})", ((each, *owner.key) for each in owner.names)
        )

    def write(self, owner: Identity, changed: Claims) -> None:
        """Replace the claims on these targets."""
        wall, clock, key = time.time_ns(), now(), owner.key
        self.for_each(f"DELETE FROM claims WHERE filter = {_FILTER} AND target = ?", ((*key, pack(t)) for t in changed))
        self.for_each(
            f"INSERT INTO claims VALUES ({_FILTER}, ?, ?, ?, ?, ?)",
            (
                (*key, pack(target), listing, tag, wall, PERMANENT if until == PERMANENT else wall + until - clock)
                for target, claims in changed.items()
                for listing, tag, _, until in claims
            ),
        )
        columns = "filter, target, listing, tag"
        expired = f"SELECT {columns} FROM claims WHERE expires <= ? LIMIT ?"
        self.rows(f"DELETE FROM claims WHERE ({columns}) IN ({expired})", wall, _SWEEP + len(changed))

    def count(self, owner: Identity) -> int:
        """The prefixes that have an unexpired claim."""
        query = f"SELECT count(DISTINCT target) FROM claims WHERE filter = {_FILTER} AND target > ? AND expires > ?"
        return int(self.rows(query, *owner.key, pack(SLOTS), time.time_ns())[0][0])
