"""Who asked for each live entry of a running filter, indexed so that one change costs the same at any size.

The kernel has the truth, and a ledger only explains it. A filter carries the stamp of the ledger that wrote its
entries last. A ledger that finds another stamp, as after root's change to a user's filter, is rebuilt.

A change is committed to the ledger first, and meanwhile the stamp has the bit _WRITING. So if the writer is killed,
the next one can finish the change.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

from ...addresses.prefixes import BITS, Prefix
from ...addresses.values import SECOND
from ...bpf import layouts
from ...bpf.kernel_filter import KernelFilter, now
from ...errors import Error
from ...files import storage
from ...rules.model import ALLOW, DENY
from .. import live
from ..live import Entries, Entry, Subject
from . import database, kept
from .claims import PERMANENT, Add, Claim, Claims, Edit, entry_of, pack, unpack
from .database import Database

_WRITING = 1 << 57
_SWEEP = 64  # Expired entries that one change removes, unless it needs the room that the others take.
_BULK = 500  # From this many new entries on, reading all timed entries is faster than asking for each.
_CLOCK_SLACK = 2 * SECOND
_OF_FILTER = "ledger = (SELECT id FROM ledgers WHERE name = ? AND filter = ?)"


def name_of(loaded: KernelFilter) -> str:
    """A filter that is started again takes over the rows of the last one, so they do not pile up."""
    return f"{loaded.owner}-{loaded.label.name.replace('/', '_')}.{os.stat('/proc/thread-self/ns/net').st_ino}"


def _filter_of(loaded: KernelFilter) -> str:
    return f"{database.boot_id()} {loaded.id}"


def _new_stamp() -> int:
    return int.from_bytes(os.urandom(7), "little") | 1 << 56


def _claim(listing: int, tag: str, is_kept: int, until: int) -> Claim:
    return Claim(int(listing), str(tag), bool(is_kept), int(until))


def _select(store: Database, condition: str, *values: object) -> Claims:
    """A damaged row is left out, which costs an entry its tags."""
    found: Claims = {}
    for subject, claims in store.rows(f"SELECT target, claims FROM entries WHERE {condition}", *values):
        with suppress(ValueError, TypeError, LookupError, OverflowError):
            found[unpack(subject)] = [_claim(*each) for each in json.loads(claims)]
    return found


def _of_version_1(loaded: KernelFilter) -> Claims:
    """That version had a file for each filter."""
    found: Claims = {}
    with suppress(Error, ValueError, TypeError, LookupError):
        if os.path.exists(path := storage.runtime_path(f"{name_of(loaded)}.ledger")):
            query = "SELECT claims.* FROM claims, summary, pragma_user_version WHERE filter = ? AND user_version = 1"
            with closing(database.connect(path)) as connection:
                for subject, *claim in Database(path, connection).rows(query, _filter_of(loaded)):
                    found.setdefault(unpack(subject), []).append(_claim(*claim))
    return found


def _explain(entry: Entry, candidates: list[Claim], is_restored: bool = False) -> list[Claim]:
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
    if PERMANENT < entry.deny_until < layouts.FOREVER:  # See show_unrecorded_bans().
        found = Add(Claim(DENY, "", False, entry.deny_until - PERMANENT)).apply(0, found)
    return found


def read(loaded: KernelFilter, store: Database | None = None, inherited: Claims | None = None) -> Claims:
    """The claims behind all of the kernel's entries, as far as this user knows them. Some may have expired."""
    stamp, recorded, stored = live.stamp(loaded), Claims(), Claims()
    if stamp == live.EMPTY:
        return {}
    entries = live.read(loaded)
    on_disk = nullcontext(store) if store and store.is_on_disk else database.on_disk()
    with suppress(Error), on_disk as store:  # `status` reports a failure.
        recorded = inherited or _select(store, _OF_FILTER, name_of(loaded), _filter_of(loaded)) or _of_version_1(loaded)
        if loaded.owner == os.geteuid() and not entries.keys() <= recorded.keys():
            stored = kept.read(store, kept.identity(loaded))
    return {
        subject: _explain(entry, recorded.get(subject) or stored.get(subject, []), stamp == live.RESTORED)
        for subject, entry in entries.items()
    }


def finish_interrupted(loaded: KernelFilter) -> None:
    if not (stamp := live.stamp(loaded)) & _WRITING:
        return
    with suppress(Error), database.on_disk() as store:
        for (number,) in store.rows("SELECT id FROM ledgers WHERE stamp = ?", stamp ^ _WRITING):
            wanted = {subject: entry_of(claims) for subject, claims in _select(store, "ledger = ?", number).items()}
            if [(len(wanted),)] != store.rows("SELECT count(*) FROM entries WHERE ledger = ?", number):
                return  # The entry of a damaged row would be lifted.
            present = live.read(loaded)
            wanted = {**dict.fromkeys(present, Entry()), **wanted}
            live.put(loaded, {subject: entry for subject, entry in wanted.items() if present.get(subject) != entry})
            live.set_stamp(loaded, stamp ^ _WRITING if any(map(any, wanted.values())) else live.EMPTY)


class Ledger:
    """For one change, under the lock: plan(), begin_writing(), store_summary(), a commit, and then write()."""

    def __init__(self, store: Database, loaded: KernelFilter, inherited: Claims | None = None) -> None:
        self._store, self.loaded, self._stamp = store, loaded, live.stamp(loaded)
        self.changes: Entries = {}
        key = name_of(loaded), _filter_of(loaded)
        query = "SELECT id, CAST(prefixes AS INT) FROM ledgers WHERE name = ? AND filter = ? AND stamp = ?"
        if valid := store.rows(f"{query} AND prefixes IS NOT NULL", *key, self._stamp):
            self._id, self._prefixes = valid[0]
            return
        claims = read(loaded, store, inherited)
        outdated, values = "FROM ledgers WHERE name = ? OR filter NOT LIKE ?", (key[0], f"{database.boot_id()}%")
        store.rows(f"DELETE FROM entries WHERE ledger IN (SELECT id {outdated})", *values)
        store.rows(f"DELETE {outdated}", *values)
        store.rows("INSERT INTO ledgers VALUES (NULL, ?, ?, NULL, 0)", *key)
        self._id, self._prefixes = store.rows("SELECT last_insert_rowid()")[0][0], 0
        self._replace((), claims)

    def _replace(self, before: Collection[Subject], after: Claims) -> None:
        """`before` are those of the subjects that had an entry."""
        rows = {each: claims for each, claims in after.items() if claims}
        self._store.for_each(
            "DELETE FROM entries WHERE ledger = ? AND target = ?",
            ((self._id, pack(each)) for each in after if each not in rows),
        )
        self._store.for_each(
            "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)",
            ((self._id, pack(each), max(c.until for c in claims), json.dumps(claims)) for each, claims in rows.items()),
        )
        self._prefixes += sum(isinstance(each, Prefix) for each in rows)
        self._prefixes -= sum(isinstance(each, Prefix) for each in before)

    def _subjects(self, condition: str, *values: object) -> list[Subject]:
        found, query = [], f"SELECT target FROM entries WHERE ledger = ? AND {condition}"
        for (subject,) in self._store.rows(query, self._id, *values):
            with suppress(ValueError, TypeError, LookupError):
                found.append(unpack(subject))
        return found

    def _sweep(self, limit: int) -> None:
        expired = self._subjects("until <= ? LIMIT ?", now(), limit)
        self._replace(expired, {each: [] for each in expired})
        self.changes.update(dict.fromkeys(expired, Entry()))

    def _timed_near(self, prefix: Prefix) -> list[Subject]:
        """The timed entries around a prefix and inside it. The plus keeps SQLite from using the index on `until`."""
        outer = [pack(prefix.widened(length)) for length in range(prefix.length)]
        inner = pack(prefix), pack(Prefix(prefix.version, prefix.last, BITS[prefix.version]))
        around = self._subjects(f"target IN ({', '.join('?' * len(outer))}) AND +until < ?", *outer, PERMANENT)
        return around + self._subjects("target BETWEEN ? AND ? AND +until < ?", *inner, PERMANENT)

    def _excess(self, newly_timed: list[Prefix]) -> str:
        """Why the entries do not fit, if they do not. The kernel steps through expired ones MAX_NESTING times."""
        if self._prefixes > layouts.MAX_LIVE:
            return live.FULL
        if len(newly_timed) < _BULK:
            timed = [each for prefix in newly_timed for each in self._timed_near(prefix)]
        else:
            timed = self._subjects("until < ?", PERMANENT)
        enclosing: list[Prefix] = []
        for prefix in sorted({each for each in timed if isinstance(each, Prefix)}):
            enclosing = [*(outer for outer in enclosing if outer.covers(prefix)), prefix]
            if len(enclosing) > layouts.MAX_NESTING:
                return f"{prefix}: at most {layouts.MAX_NESTING} timed entries can lie inside each other; forget one"
        return ""

    def plan(self, subjects: Collection[Subject], edit: Edit) -> set[Subject]:
        """Fills `changes`, or raises Error for a change that does not fit. Returns the subjects that it alters."""
        time, kernel, before = now(), live.View(self.loaded), Claims()
        for each in subjects:
            if (entry := kernel.get(each)) and any(entry):
                recorded = _select(self._store, "ledger = ? AND target = ?", self._id, pack(each))
                before[each] = [claim for claim in _explain(entry, recorded.get(each, [])) if time < claim.until]
        after = {each: edit.apply(each, before.get(each, [])) for each in subjects}
        self._replace(before, after)
        self._after = after
        self.changes.update((each, entry_of(claims)) for each, claims in after.items())
        self._sweep(_SWEEP)
        timed = [each for each, claims in after.items() if claims and all(c.until != PERMANENT for c in claims)]
        if self._excess(prefixes := [each for each in timed if isinstance(each, Prefix)]):
            self._sweep(-1)
            if excess := self._excess(prefixes):
                raise Error(excess)
        self._is_empty = not self._subjects("1 LIMIT 1")
        return {each for each, claims in after.items() if claims != before.get(each, [])}

    def _restamp(self, stamp: int) -> None:
        """Root and the owner do not share a lock. If the other one has written meanwhile, no ledger is valid."""
        live.set_stamp(self.loaded, stamp if live.stamp(self.loaded) == self._stamp else _new_stamp())
        self._stamp = stamp

    def begin_writing(self) -> None:
        self._restamp(_new_stamp() | _WRITING)

    def store_summary(self) -> None:
        update = "UPDATE ledgers SET stamp = ?, prefixes = ? WHERE id = ?"
        self._store.rows(update, self._stamp ^ _WRITING, self._prefixes, self._id)

    def show_unrecorded_bans(self, edit: Edit) -> None:
        """A ban that no ledger will know of must not hide behind a longer one, whose release would then lift it.

        So it outlasts that one by a moment, and the next ledger takes it for a ban without a tag. Nothing outlasts a
        permanent ban, but every time above PERMANENT means the same to the filter, so there its end is added to that.
        """
        kernel = live.View(self.loaded)
        ban = edit.claim if isinstance(edit, Add) and edit.claim.listing == DENY else None
        for each, claims in self._after.items():
            entry, untagged = self.changes[each], [c for c in claims if c[:3] == (DENY, "", False)]
            if entry.deny_until > PERMANENT:
                if ends := [claim.until for claim in (ban, *untagged) if claim]:
                    self.changes[each] = entry._replace(deny_until=PERMANENT + max(ends))
            elif ban and entry == kernel.get(each):
                self.changes[each] = entry._replace(deny_until=entry.deny_until + _CLOCK_SLACK)

    @contextmanager
    def write(self) -> Iterator[None]:
        """If the block fails, the earlier entries are put back."""
        kernel = live.View(self.loaded)
        present = {each: kernel.get(each) or Entry() for each in self.changes}
        previous = {each: entry for each, entry in present.items() if entry != self.changes[each]}
        try:
            live.put(self.loaded, {each: self.changes[each] for each in previous})
            yield
        except BaseException:
            live.set_stamp(self.loaded, _new_stamp())
            live.put(self.loaded, previous)
            raise
        # EMPTY makes the filter skip all entries, so a ledger's word is not enough for it.
        self._restamp(live.EMPTY if self._is_empty and not live.read(self.loaded) else self._stamp ^ _WRITING)


def inherit(loaded: KernelFilter, sibling: KernelFilter) -> None:
    """Give a new filter of a service the entries that its other filters have, and their tags if they can be stored."""
    if not (claims := read(sibling)):
        return
    live.set_stamp(loaded, live.UNRECORDED)
    live.put(loaded, {subject: entry_of(each) for subject, each in claims.items()})
    with suppress(Error), database.on_disk(writing=True) as store:
        Ledger(store, loaded, claims)  # It has no stamp, so its first use checks it against the kernel.
        store.commit()
