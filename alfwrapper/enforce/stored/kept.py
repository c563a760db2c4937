"""Entries that outlast a restart: which filter gets them, their rows in the database, and putting them back.

The rows have wall-clock times, because the filters' clock starts again at each boot.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...addresses.ports import SLOTS
from ...bpf.kernel_filter import KernelFilter, now
from ...errors import Error, warn
from ...kernel import sockets
from ...rules.model import ALLOW, DENY
from .. import live, metadata
from ..live import Subject
from . import database
from .claims import PERMANENT, Claim, Claims, entry_of, pack, unpack
from .database import Database

_NAMED_NAMESPACES = "/run/netns"
_FILTER = "(SELECT id FROM filters WHERE (unit, name, namespace) = (?, ?, ?))"
_SWEEP = 64  # Expired rows that one change removes, besides one for each row that it adds.


class Identity(NamedTuple):
    """What a filter has in common with the one that follows it after a restart. Each user has a separate database."""

    unit: str
    name: str  # Empty if the rules are the unit's. Its filters share their entries, whichever names were free.
    namespace: str  # Empty in a unit, which may get a new network namespace at each start.
    names: frozenset[str] = frozenset()  # What a command may call the filter.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.unit, self.name, self.namespace


def _namespace() -> str:
    """A name for this network namespace that outlasts a reboot, if the namespace itself does."""
    try:
        # Unlike /proc/1/ns/net, any user may look at this file, and each namespace has its own.
        if os.stat("/proc/1/net/dev").st_ino == os.stat("/proc/thread-self/net/dev").st_ino:
            return "host"
    except OSError:
        return "host"
    own = os.stat("/proc/thread-self/ns/net")
    with suppress(OSError):
        for name in sorted(os.listdir(_NAMED_NAMESPACES)):
            if os.path.samestat(own, os.stat(f"{_NAMED_NAMESPACES}/{name}")):
                return f"netns {name}"
    return f"unnamed {database.boot_id()} {sockets.namespace().to_bytes(8, 'little').hex()}"


def identity(loaded: KernelFilter) -> Identity:
    known = metadata.read(loaded)
    names = frozenset(filter(None, (loaded.label.name, known.unit)))
    if known.unit and (source := known.origin.unit):
        return Identity(source, "", "", names | {source, source.removesuffix(".service")})
    return Identity(known.unit, loaded.label.name, "" if known.unit else _namespace(), names)


def named(store: Database, name: str) -> list[Identity]:
    """The filters that have had kept entries under this name or unit."""
    query = "SELECT unit, name, namespace FROM names JOIN filters ON id = filter WHERE alias = ?"
    rows = store.rows(f"{query} AND namespace IN ('', ?)", name, _namespace()) if name.isprintable() else []
    return [Identity(*row) for row in rows]


def read(store: Database, owner: Identity, subjects: Iterable[Subject] | None = None) -> Claims:
    """The claims that have not expired."""
    query = f"SELECT target, listing, tag, made, expires FROM claims WHERE filter = {_FILTER}"
    if subjects is None:
        rows = store.rows(query, *owner.key)
    else:
        rows = [row for each in subjects for row in store.rows(f"{query} AND target = ?", *owner.key, pack(each))]
    wall, clock = time.time_ns(), now()
    found: Claims = {}
    try:
        for subject, listing, tag, made, expires in rows:
            if listing not in (ALLOW, DENY):
                raise ValueError(listing)
            # A machine can boot with its clock far behind. That must not make an entry longer than it ever was.
            until = PERMANENT if expires == PERMANENT else clock + int(expires - max(wall, made))
            if until > clock:
                found.setdefault(unpack(subject), []).append(Claim(listing, str(tag), True, until))
    except (ValueError, TypeError, LookupError):
        raise database.damaged(store.path, "an entry is damaged") from None
    return found


def write(store: Database, owner: Identity, changed: Claims) -> None:
    """Replace the claims on these subjects."""
    wall, clock, key = time.time_ns(), now(), owner.key
    if any(changed.values()):
        store.rows("INSERT OR IGNORE INTO filters VALUES (NULL, ?, ?, ?)", *key)
        store.for_each(f"INSERT OR IGNORE INTO names VALUES (?, {_FILTER})", ((each, *key) for each in owner.names))
    store.for_each(f"DELETE FROM claims WHERE filter = {_FILTER} AND target = ?", ((*key, pack(t)) for t in changed))
    rows = (
        (*key, pack(subject), listing, tag, wall, PERMANENT if until == PERMANENT else wall + until - clock)
        for subject, claims in changed.items()
        for listing, tag, _, until in claims
    )
    store.for_each(f"INSERT INTO claims VALUES ({_FILTER}, ?, ?, ?, ?, ?)", rows)
    columns = "filter, target, listing, tag"
    expired = f"SELECT {columns} FROM claims WHERE expires <= ? LIMIT ?"
    store.rows(f"DELETE FROM claims WHERE ({columns}) IN ({expired})", wall, _SWEEP + len(changed))
    # A namespace without a name ends with the boot, so no filter can ask for its entries again.
    gone = "SELECT id FROM filters WHERE namespace LIKE 'unnamed _% %' AND namespace NOT LIKE ?"
    for table, column in (("claims", "filter"), ("names", "filter"), ("filters", "id")):
        store.rows(f"DELETE FROM {table} WHERE {column} IN ({gone})", f"unnamed {database.boot_id()}%")


def remove(store: Database, owner: Identity) -> None:
    """With its names, so that no command takes it for a filter that is only stopped."""
    for table, column in (("claims", "filter"), ("names", "filter"), ("filters", "id")):
        store.rows(f"DELETE FROM {table} WHERE {column} = {_FILTER}", *owner.key)


def count(store: Database, owner: Identity) -> int:
    """The prefixes that have an unexpired claim."""
    query = f"SELECT count(DISTINCT target) FROM claims WHERE filter = {_FILTER} AND target > ? AND expires > ?"
    return int(store.rows(query, *owner.key, pack(SLOTS), time.time_ns())[0][0])


def _stored_for(loaded: KernelFilter) -> Claims:
    if loaded.owner != os.geteuid() or not database.exists():
        return {}
    with database.on_disk() as store:
        return read(store, identity(loaded))


def problems(loaded: KernelFilter) -> list[str]:
    try:
        _stored_for(loaded)
    except Error as error:
        return [f"its kept entries cannot be read: {error}"]
    return []


def restore(loaded: KernelFilter) -> None:
    """Give a new filter its kept entries. Call it after its table is written, and before it is attached."""
    try:
        if stored := _stored_for(loaded):
            live.set_stamp(loaded, live.RESTORED)
            live.put(loaded, {each: entry_of(claims) for each, claims in stored.items() if live.fits(loaded, each)})
    except (Error, OSError) as error:
        warn(f"{loaded.label.name} starts without all of its kept entries: {error}")
