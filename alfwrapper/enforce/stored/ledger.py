"""The claims behind a running filter's live entries, indexed so that one change costs the same at any size.

The kernel has the truth. A ledger is valid while the filter carries the stamp that the ledger gave it. After a
change by anyone else, such as root on a user's filter, it is rebuilt from the kernel's entries.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress

from ...addresses.prefixes import BITS, Prefix
from ...addresses.values import SECOND
from ...bpf import layouts
from ...bpf.kernel_filter import KernelFilter, now
from ...errors import Error
from ...rules.model import ALLOW, DENY
from .. import files, live
from ..live import Entries, Entry, Target
from . import database, kept
from .claims import PERMANENT, Claim, Claims, Edit, entry_of, pack, unexpired, unpack

VERSION = 1
_SCHEMA = [
    "CREATE TABLE claims (target BLOB, listing INT, tag TEXT, is_kept INT, until INT,"
    " PRIMARY KEY (target, listing, tag, is_kept)) WITHOUT ROWID",
    "CREATE INDEX by_expiry ON claims (until)",
    # One row. `timed` counts the timed entries by their prefix length, as JSON.
    "CREATE TABLE summary (stamp INT, filter TEXT, prefixes INT, timed TEXT)",
    "INSERT INTO summary VALUES (NULL, '', 0, '[]')",
]
_SWEEP = 64  # Expired claims that one change removes, unless it needs the room that the others take.
_BULK = 500  # From this many new entries on, reading all timed entries is faster than asking for each.
_CLOCK_SLACK = 2 * SECOND


def _path(loaded: KernelFilter) -> str:
    """By name, so that a filter which takes over another's entries also takes over their claims."""
    namespace = os.stat("/proc/thread-self/ns/net").st_ino
    folder = "/run/alfwrapper" if os.geteuid() == 0 else files.lasting_folder()
    return f"{folder}/{loaded.owner}-{loaded.label.name.replace('/', '_')}.{namespace}.ledger"


def _is_timed(claims: list[Claim]) -> bool:
    return bool(claims) and all(claim.until != PERMANENT for claim in claims)


def _explain(entry: Entry, candidates: list[Claim], is_restored: bool) -> list[Claim]:
    """Claims that add up to the kernel's entry. What no candidate accounts for becomes a claim without a tag."""
    found: list[Claim] = []
    for listing, until in ((ALLOW, entry.allow_until), (DENY, entry.deny_until)):
        if not (until := min(until, PERMANENT)):
            continue
        by_length = sorted((each for each in candidates if each.listing == listing), key=lambda each: each.until)
        claims = {each[:3]: each._replace(until=min(each.until, until)) for each in by_length}
        # A kept claim's end comes from the wall clock, which may have been set since the filter was given it.
        if by_length and (is_restored or until - by_length[-1].until < _CLOCK_SLACK):
            longest = by_length[-1]._replace(until=until)
        else:
            longest = Claim(listing, "", False, until)
        found += {**claims, longest[:3]: longest}.values()
    return found


class Ledger(database.Transaction):
    """A writer holds the filter's lock, and calls plan(), write() and commit() in this order."""

    def __init__(self, loaded: KernelFilter, writing: bool) -> None:
        super().__init__(_path(loaded), VERSION, _SCHEMA, writing, durable=False)
        self.loaded, self._filter = loaded, f"{kept.boot_id()} {loaded.id}"
        self._stamp = live.stamp(loaded)
        self._previous: Entries = {}
        self.changes: Entries = {}
        try:
            ((stamp, known_filter, self._prefixes, timed),) = self.rows("SELECT * FROM summary")
            self._timed = Counter[int](dict(json.loads(timed)))
        except (ValueError, TypeError, database.DatabaseError):
            self.close()
            raise database.DatabaseError(self.path, "its summary is damaged", True) from None
        self._is_valid, self._is_same_filter = stamp == self._stamp, known_filter == self._filter

    def _select(self, condition: str, *values: object) -> Claims:
        found: Claims = {}
        for target, listing, tag, is_kept, until in self.rows(f"SELECT * FROM claims WHERE {condition}", *values):
            found.setdefault(unpack(target), []).append(Claim(listing, tag, bool(is_kept), until))
        return found

    def every(self) -> Claims:
        if self._is_valid:
            return self._select("1")
        return _from_kernel(self.loaded, self._select("1") if self._is_same_filter else {})

    def rebuild_if_stale(self) -> None:
        if not self._is_valid:
            claims = self.every()
            self.rows("DELETE FROM claims")
            self._prefixes, self._timed, self._is_valid = 0, Counter(), True
            self._replace({}, claims)

    def _claims_on(self, targets: Iterable[Target]) -> Claims:
        query = "SELECT listing, tag, is_kept, until FROM claims WHERE target = ?"
        return {target: [Claim(*row) for row in self.rows(query, pack(target))] for target in targets}

    def _replace(self, before: Claims, after: Claims) -> None:
        self.for_each("DELETE FROM claims WHERE target = ?", ((pack(each),) for each in before if before[each]))
        rows = ((pack(target), *claim) for target, claims in after.items() for claim in claims)
        self.for_each("INSERT INTO claims VALUES (?, ?, ?, ?, ?)", rows)
        for step, side in ((-1, before), (1, after)):
            for target, claims in side.items():
                if claims and isinstance(target, Prefix):
                    self._prefixes += step
                    if _is_timed(claims):
                        self._timed[target.length] += step

    def _sweep(self, time: int, limit: int) -> None:
        rows = self.rows("SELECT target FROM claims WHERE until <= ? LIMIT ?", time, limit)
        before = self._claims_on(unpack(target) for (target,) in rows)
        after = {target: unexpired(claims, time) for target, claims in before.items()}
        self._replace(before, after)
        self.changes.update((target, Entry()) for target, claims in after.items() if not claims)

    def _timed_between(self, first: bytes, last: bytes) -> list[Prefix]:
        query = "SELECT target FROM claims WHERE target BETWEEN ? AND ? GROUP BY target HAVING max(until) < ?"
        targets = (unpack(target) for (target,) in self.rows(query, first, last, PERMANENT))
        return [target for target in targets if isinstance(target, Prefix)]

    def _timed_near(self, prefix: Prefix, lengths: list[int]) -> list[Prefix]:
        """The timed entries around a prefix and inside it."""
        outer = [pack(prefix.widened(length)) for length in lengths if length < prefix.length]
        found = self._timed_between(pack(prefix), pack(Prefix(prefix.version, prefix.last, BITS[prefix.version])))
        return found + [each for key in outer for each in self._timed_between(key, key)]

    def _excess(self, newly_timed: list[Prefix]) -> str:
        """The kernel steps through expired entries too, and only MAX_NESTING times."""
        if self._prefixes > layouts.MAX_LIVE:
            return live.FULL
        lengths = list(+self._timed)
        if len(lengths) <= layouts.MAX_NESTING:
            return ""
        if len(newly_timed) < _BULK:
            timed = [each for prefix in newly_timed for each in self._timed_near(prefix, lengths)]
        else:
            timed = self._timed_between(b"", b"\xff")
        enclosing: list[Prefix] = []
        for prefix in sorted(set(timed)):
            enclosing = [*(outer for outer in enclosing if outer.covers(prefix)), prefix]
            if len(enclosing) > layouts.MAX_NESTING:
                return f"{prefix}: at most {layouts.MAX_NESTING} timed entries can lie inside each other; forget one"
        return ""

    def plan(self, targets: Iterable[Target], edit: Edit) -> set[Target]:
        """Fills `changes`, or raises Error for a change that does not fit. Returns the targets that the edit alters."""
        time = now()
        before = self._claims_on(targets)
        after = {target: edit.apply(target, unexpired(claims, time)) for target, claims in before.items()}
        self._replace(before, after)
        self.changes.update((target, entry_of(claims)) for target, claims in after.items())
        self._sweep(time, _SWEEP)
        timed = [target for target, claims in after.items() if isinstance(target, Prefix) and _is_timed(claims)]
        if self._excess(timed):
            self._sweep(time, -1)
            if excess := self._excess(timed):
                raise Error(excess)
        return {target for target, claims in after.items() if claims != unexpired(before[target], time)}

    def _restamp(self, stamp: int) -> None:
        """Root and the owner do not share a lock. If the other one has written meanwhile, no ledger is valid."""
        is_undisturbed = live.stamp(self.loaded) == self._stamp
        live.set_stamp(self.loaded, stamp if is_undisturbed else live.UNRECORDED)
        self._stamp = stamp

    def write(self) -> None:
        entries = live.View(self.loaded)
        current = {target: entries.get(target) or Entry() for target in self.changes}
        self._previous = {target: entry for target, entry in current.items() if entry != self.changes[target]}
        self._restamp(int.from_bytes(os.urandom(7), "little") | 1 << 56)
        live.put(self.loaded, {target: self.changes[target] for target in self._previous})
        summary = (self._stamp, self._filter, self._prefixes, json.dumps(list((+self._timed).items())))
        self.rows("UPDATE summary SET stamp = ?, filter = ?, prefixes = ?, timed = ?", *summary)

    def undo(self) -> None:
        """After a failure in write() or later."""
        if self._previous:
            live.set_stamp(self.loaded, live.UNRECORDED)
            live.put(self.loaded, self._previous)

    def commit(self) -> None:
        is_empty = not self.rows("SELECT 1 FROM claims LIMIT 1")
        super().commit()
        if is_empty:
            self._restamp(live.EMPTY)


def _from_kernel(loaded: KernelFilter, recorded: Claims) -> Claims:
    stamp, stored = live.stamp(loaded), {}
    if stamp == live.EMPTY:
        return {}
    with suppress(Error):  # restore() and `status` report it.
        stored = kept.read(loaded)
    return {
        target: _explain(entry, recorded.get(target) or stored.get(target, []), stamp == live.RESTORED)
        for target, entry in live.read(loaded).items()
    }


def open_for_writing(loaded: KernelFilter, warnings: list[str]) -> Ledger:
    try:
        ledger = Ledger(loaded, writing=True)
    except database.DatabaseError as error:
        if not error.is_damaged:
            raise
        os.unlink(_path(loaded))
        warnings.append(f"{_path(loaded)} was damaged and has been rebuilt; entries that are not kept lost their tags")
        ledger = Ledger(loaded, writing=True)
    return ledger


def read(loaded: KernelFilter) -> Claims:
    """The claims behind each entry, as far as this user knows them. Expired claims are included."""
    if live.stamp(loaded) != live.EMPTY and os.path.exists(_path(loaded)):
        with suppress(Error, ValueError), closing(Ledger(loaded, writing=False)) as ledger:
            return ledger.every()
    return _from_kernel(loaded, {})


def describe(claims: Iterable[Claim], listing: int, time: int) -> dict[str, object]:
    """The fields that a `live` row of `status --json` has about them."""
    standing = [claim for claim in unexpired(claims, time) if claim.listing == listing]
    tags = sorted({claim.tag for claim in standing if claim.tag})
    return {"tags": tags, "keep": any(claim.is_kept for claim in standing)}
