"""Adds and removes live entries. Nothing here prints, and threads may call it at the same time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from ..addresses.prefixes import BITS, Prefix
from ..bpf import backends, layouts
from ..bpf.kernel_filter import now
from ..enforce import live, metadata, running
from ..enforce.judge import Judge
from ..enforce.live import Subject
from ..enforce.stored import claims, database, kept
from ..enforce.stored.claims import Add, Claim, Claims, Edit, Release
from ..enforce.stored.database import Database
from ..enforce.stored.ledger import Ledger
from ..enforce.stored.ledger import read as read_claims
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..rules.model import ALLOW, DENY, NOT_LISTED, TRUST
from . import left_out, lockout
from .apply import Caution, Step, apply
from .kill import end_connections, require_possible
from .repair import repair

_MAX_WARNINGS = 10  # Of one kind.
_PATIENCE = 0.2  # Seconds. A program may ban a client in the middle of serving others.


class Outcome(NamedTuple):
    warnings: list[str]
    connections_ended: int | None = None  # None when no connection had to be looked for.


def _first_few(warnings: Iterable[str]) -> list[str]:
    found = list(islice(warnings, _MAX_WARNINGS + 1))
    return found if len(found) <= _MAX_WARNINGS else [*found[:-1], "further warnings of this kind are left out"]


def _trusted(target: RunningFilter, denied: list[Prefix]) -> Iterable[str]:
    """A network is probed at both ends only."""
    judge = Judge(target.loaded, {})
    for section in (each for each in judge.metadata.sections if "Trust" in each.facts.quoted):
        slot = section.ports.spans[0][0] if section.ports else None
        others = " ".join(str(each.ports) for each in judge.metadata.sections if each.ports)
        where = f" on port {section.ports}" if section.ports else f" on all ports but {others}" if others else ""
        for prefix in denied:
            ends = {Prefix(prefix.version, end, BITS[prefix.version]) for end in (prefix.network, prefix.last)}
            for address in sorted(ends):
                if (finding := judge.listed(address, slot)).listing == TRUST:
                    whom = f" on the trusted part of {prefix}" if address != prefix else " there" if where else ""
                    yield f"{address} is trusted by {finding.rule}{where}, so this deny has no effect{whom}"
                    break


class _Change(Step):
    """One step serves all the filters, because they share a transaction. Without filters, it changes kept entries."""

    def __init__(self, subjects: Collection[Subject] | None, edit: Edit, must_keep: bool, resources: ExitStack) -> None:
        self._subjects, self._edit, self._must_keep, self._resources = subjects or (), edit, must_keep, resources
        self._is_for_all = subjects is None
        self.filters: Sequence[RunningFilter] = []
        self.owners: list[kept.Identity] = []  # Whose kept entries it changes.
        self.warnings: list[str] = []
        self._is_unrecorded = False  # The database has other claims, and will not have this change.

    @property
    def addresses(self) -> list[Prefix]:
        return [each for each in self._subjects if isinstance(each, Prefix)]

    @property
    def is_kept(self) -> bool:
        return isinstance(self._edit, Add) and self._edit.claim.is_kept

    def _go_on_without_keeping(self, cause: str) -> None:
        if self._must_keep or not self.filters:
            raise Error(f"nothing was changed, because kept entries cannot be stored: {cause}")
        if isinstance(self._edit, Add) and self.is_kept:
            self._edit = Add(self._edit.claim._replace(is_kept=False))
            self.warnings.append(f"the ban is in force, but cannot be kept through a restart: {cause}")

    def _plan(self, store: Database) -> None:
        self._store, self._kept_before = store, dict[kept.Identity, Claims]()
        if self._is_for_all:
            found = [read_claims(each.loaded, store) for each in self.filters]
            found += [kept.read(store, owner) for owner in self.owners]
            self._subjects = {
                each for some in found for each in some if self._edit.apply(each, some[each]) != some[each]
            }
        self._ledgers = [Ledger(store, each.loaded) for each in self.filters]
        self.altered = {each for ledger in self._ledgers for each in ledger.plan(self._subjects, self._edit)}
        for owner in self.owners if store.is_on_disk and (self.is_kept or isinstance(self._edit, Release)) else ():
            stored = kept.read(store, owner, self._subjects)
            before = {each: stored.get(each, []) for each in self._subjects}
            after = {each: self._edit.apply(each, before[each]) for each in before}
            kept.write(store, owner, after if self.is_kept else {k: v for k, v in after.items() if v != before[k]})
            self._kept_before[owner] = before
            self.altered.update(each for each in before if after[each] != before[each])
            if not self.filters and kept.count(store, owner) > layouts.MAX_LIVE:
                raise Error(live.FULL)

    def _go_on_without_disk(self, error: database.Unusable) -> None:
        """A full disk or a damaged file must not keep an admin from giving or lifting a ban."""
        self._go_on_without_keeping(str(error))
        with suppress(Error):
            self._is_unrecorded = database.exists()
        if isinstance(self._edit, Release) and self._is_unrecorded:
            self.warnings.append(f"only the running filter was changed, so a kept entry may return: {error}")
        if isinstance(self._edit, Add) and self._edit.claim.tag:
            self.warnings.append(f"the entry is made, but without its tag: {error}")

    def check(self, caution: Caution) -> None:
        for each in self.filters:
            if not all(live.fits(each.loaded, subject) for subject in self._subjects):
                cause = f"{each.name} filters a {each.target.type}, and only XDP has port rules"
                raise Error(f"--port: {cause}; give a prefix")
            if self.is_kept and not each.is_own:
                self._go_on_without_keeping(f"{each.name} starts with its owner's entries only; run this as that user")
        try:
            self._plan(self._resources.enter_context(database.on_disk(writing=True)))
        except database.Unusable as error:
            self._resources.close()
            self._go_on_without_disk(error)
            self._plan(self._resources.enter_context(database.in_memory()))

        listing = self._edit.claim.listing if isinstance(self._edit, Add) else NOT_LISTED
        if caution is Caution.FORCED or listing == ALLOW or not (session := lockout.session()):
            return
        for each, ledger in zip(self.filters, self._ledgers):
            if each.affects(session):
                lockout.require_passage(session, Judge(each.loaded, live.View(each.loaded, ledger.changes)))
        if not self.filters and listing == DENY and any(each.covers(session.client) for each in self.addresses):
            raise lockout.refusal(session, "the filter would drop it from its next start")

    def load(self) -> None:
        for ledger in self._ledgers:
            ledger.begin_writing()
        try:
            for ledger in self._ledgers:
                ledger.store_summary()
            self._store.commit()
        except database.Unusable as error:
            self._go_on_without_disk(error)
        finally:
            self._resources.close()
        for ledger in self._ledgers if self._is_unrecorded else ():
            ledger.show_unrecorded_bans(self._edit)

    @contextmanager
    def swap(self) -> Iterator[None]:
        try:
            with ExitStack() as written:
                for ledger in self._ledgers:
                    written.enter_context(ledger.write())
                yield
        except BaseException:
            with suppress(Error), database.on_disk(writing=True) as store:
                for owner, before in reversed(self._kept_before.items()):
                    kept.write(store, owner, before)
                store.commit()
            raise

    def record(self) -> None:
        if isinstance(self._edit, Release) and self._edit.is_total:
            for each in self.filters:
                self.altered |= live.forget_grants(each.loaded, metadata.read(each.loaded), self.addresses)
        if isinstance(self._edit, Release) and not self._edit.only_timed_denies:
            cause = "had no live entry or grant; to remove a configured rule, edit it and run `reload`"
            if self._edit.tag:
                cause = f"had no live entry with the tag {self._edit.tag}; `status` shows the tags"
            missed = (each for each in self.addresses if each not in self.altered)
            self.warnings += _first_few(f"{each} {self._wider_ban(each) or cause}" for each in missed)

    def _wider_ban(self, prefix: Prefix) -> str:
        for each in self.filters:
            for wider in live.bans_around(each.loaded, prefix):
                if wider != prefix:
                    return f"is still banned as part of {wider}; forget that prefix, or `allow` this one"
        return ""


def _stopped_filter(name: str) -> list[kept.Identity]:
    """The one that has had kept entries under this name, if there is one."""
    with database.on_disk() as store:
        owners = kept.named(store, name)
    if len(owners) > 1:
        units = ", ".join(sorted(each.unit or "no unit" for each in owners))
        raise Error(f"{name}: several stopped filters had this name ({units}); give the unit, or start the filter")
    return owners


def change_entries(
    filters: Sequence[RunningFilter] | str,
    subjects: Iterable[Subject] | None,
    listing: int,
    duration_ns: int | None = None,
    *,
    tag: str = "",
    keep: bool | None = None,
    only_timed_denies: bool = False,
    kill: bool = False,
    force: bool = False,
) -> Outcome:
    """Change these filters, or those of this name. If none has the name, change what it will start with.

    `listing` is ALLOW, DENY, or NOT_LISTED to forget, and then `subjects` may be None for all.
    Without `keep`, a deny is kept if it can be, and an allow is not.
    """
    until = claims.PERMANENT if duration_ns is None else now() + duration_ns
    claim = Claim(listing, tag, listing == DENY if keep is None else keep, until)
    edit: Edit = Release(tag, only_timed_denies) if listing == NOT_LISTED else Add(claim)

    def must_kill() -> bool:
        return kill and listing == DENY and not all(each.target.judges_every_packet for each in change.filters)

    def find() -> Iterator[Step]:
        if not isinstance(filters, str):
            change.filters = repair(each.again() if backends.for_finding() else each for each in filters)
        else:
            try:
                change.filters = repair(running.find_all(filters))
            except running.NoSuchFilter:
                change.owners = _stopped_filter(filters) if change.is_kept or listing == NOT_LISTED else []
                if not change.owners:
                    raise
                notice = "is not running, so only the entries that are kept for its next start were changed"
                change.warnings.append(f"{filters} {notice}")
        change.owners += [kept.identity(each.loaded) for each in change.filters if each.is_own]
        if must_kill():
            require_possible()
        yield change

    with ExitStack() as resources:
        change = _Change(None if subjects is None else dict.fromkeys(subjects), edit, bool(keep), resources)
        apply(find, Caution.FORCED if force else Caution.TYPED, _PATIENCE)
    if isinstance(filters, str) and (unfiltered := left_out.units(change.filters)):
        left_out.catch_up(unfiltered, change.filters)
        change.filters = running.find_all(filters)
    for each in change.filters if listing == DENY else ():
        change.warnings += _first_few(_trusted(each, change.addresses))
    ended = end_connections(change.filters, change.addresses) if must_kill() else None
    return Outcome(list(dict.fromkeys(change.warnings)), ended)
