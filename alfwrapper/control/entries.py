"""Adds and removes live entries. Nothing here prints, and threads may call it at the same time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import NamedTuple

from ..addresses.prefixes import BITS, Prefix
from ..bpf.kernel_filter import now
from ..enforce import files, live, metadata, running
from ..enforce.judge import Judge
from ..enforce.live import Target
from ..enforce.running import RunningFilter
from ..enforce.stored import claims, kept, ledger
from ..enforce.stored.claims import Add, Claim, Edit, Release
from ..errors import Error
from ..rules.model import ALLOW, DENY, NOT_LISTED, TRUST
from . import kept_changes, lockout
from .kill import end_connections, require_possible

_MAX_WARNINGS = 10  # Of one kind.


class Outcome(NamedTuple):
    warnings: list[str]
    connections_ended: int | None = None  # None when no connection had to be looked for.


def edit_of(
    listing: int, duration_ns: int | None = None, tag: str = "", keep: bool = False, only_timed_denies: bool = False
) -> Edit:
    try:
        tag = tag and claims.parse_tag(tag)
    except ValueError as error:
        raise Error(f"{tag[:200]}: {error}") from None
    if listing == NOT_LISTED:
        return Release(tag, only_timed_denies)
    return Add(Claim(listing, tag, keep, claims.PERMANENT if duration_ns is None else now() + duration_ns))


def _first_few(warnings: Iterable[str]) -> list[str]:
    found = list(islice(warnings, _MAX_WARNINGS + 1))
    return found if len(found) <= _MAX_WARNINGS else [*found[:-1], "further warnings of this kind are left out"]


def _not_found(targets: Collection[Target], altered: set[Target], edit: Edit) -> list[str]:
    if not isinstance(edit, Release) or edit.only_timed_denies:
        return []
    cause = "had no live entry or grant; to remove a configured rule, edit it and run `reload`"
    if edit.tag:
        cause = f"had no live entry with the tag {edit.tag}; `status` shows the tags"
    return _first_few(f"{each} {cause}" for each in targets if isinstance(each, Prefix) and each not in altered)


def _trusted(target: RunningFilter, denied: list[Prefix]) -> Iterable[str]:
    """A network is probed at both ends only."""
    judge = Judge(target.loaded, {})
    for section in (each for each in judge.metadata.sections if "Trust" in each.facts.quoted):
        slot = section.ports.spans[0][0] if section.ports else None
        others = " ".join(str(each.ports) for each in judge.metadata.sections if each.ports)
        where = f" on port {section.ports}" if section.ports else f" on all ports but {others}" if others else ""
        for prefix in denied:
            for address in sorted(
                {Prefix(prefix.version, end, BITS[prefix.version]) for end in (prefix.network, prefix.last)}
            ):
                if (finding := judge.listed(address, slot)).listing == TRUST:
                    whom = f" on the trusted part of {prefix}" if address != prefix else " there" if where else ""
                    yield f"{address} is trusted by {finding.rule}{where}, so this deny has no effect{whom}"
                    break


def _require_possible(filters: Sequence[RunningFilter], targets: Collection[Target], edit: Edit) -> None:
    for each in filters:
        if not all(live.fits(each.loaded, target) for target in targets):
            raise Error(f"--port: {each.name} filters a {each.target.type}, and only XDP has port rules; give a prefix")
        if isinstance(edit, Add) and edit.claim.is_kept and not each.is_own:
            raise Error(f"--keep: {each.name} starts with its owner's kept entries only; run this as that user")


def _commit(
    filters: Sequence[RunningFilter], targets: Collection[Target], edit: Edit, guarded: bool, warnings: list[str]
) -> set[Target]:
    """Everything is planned and checked before the first write. Returns the targets that the edit alters."""
    with ExitStack() as stack:
        ledgers = [stack.enter_context(closing(ledger.open_for_writing(each.loaded, warnings))) for each in filters]
        altered: set[Target] = set()
        for planned in ledgers:
            planned.rebuild_if_stale()
            altered |= planned.plan(targets, edit)
        if guarded and (session := lockout.session()):
            for each, planned in zip(filters, ledgers):
                lockout.check_change(session, each.targets, Judge(each.loaded, live.View(each.loaded, planned.changes)))
        store, altered_in_store = kept_changes.plan(stack, filters, targets, edit, warnings)
        try:
            for planned in ledgers:
                planned.write()
            for transaction in filter(None, (*ledgers, store)):
                transaction.commit()
        except BaseException:
            for planned in ledgers:
                planned.undo()
            raise
    return altered | altered_in_store


def change_entries(
    filters: Sequence[RunningFilter],
    prefixes: Iterable[Target],
    listing: int,
    duration_ns: int | None = None,
    *,
    tag: str = "",
    keep: bool = False,
    only_timed_denies: bool = False,
    kill: bool = False,
    force: bool = False,
    look_up: bool = True,
) -> Outcome:
    """Change all of the filters, or raise Error and change none.

    `listing` is ALLOW, DENY, or NOT_LISTED to forget. `prefixes` may also hold the slots of ports, for XDP.
    Without `force`, a change that would lock out this SSH connection is refused. With `look_up`, each filter is
    found again once it is locked, because a reload may have replaced it meanwhile.
    """
    edit = edit_of(listing, duration_ns, tag, keep, only_timed_denies)
    targets = dict.fromkeys(prefixes)
    addresses = [target for target in targets if isinstance(target, Prefix)]
    _require_possible(filters, targets, edit)
    kill = kill and listing == DENY and not all(each.target.judges_every_packet for each in filters)
    if kill:
        require_possible()
    warnings: list[str] = []
    with ExitStack() as locks:
        by_name = {each.name: each for each in filters}
        for name in sorted(by_name):
            locks.enter_context(files.locked(by_name[name].loaded))
        filters = [each.again() if look_up else each for each in by_name.values()]
        altered = _commit(filters, targets, edit, listing != ALLOW and not force, warnings)
        if isinstance(edit, Release) and edit.is_total:
            for each in filters:
                altered |= live.forget_grants(each.loaded, metadata.read(each.loaded), addresses)
    warnings += _not_found(targets, altered, edit)
    if listing == DENY:
        warnings += dict.fromkeys(text for each in filters for text in _first_few(_trusted(each, addresses)))
    return Outcome(warnings, end_connections(filters, addresses) if kill else None)


def is_running(name: str) -> bool:
    """Raises Error when this process cannot see filters."""
    for each in running.every():
        with suppress(Error):
            if each.is_own and name in kept.identity(each.loaded).names:
                return True
    return False


def change_stopped(name: str, targets: Collection[Target], edit: Edit, force: bool) -> Outcome | None:
    """Change what a stopped filter will start with. None if this is no such change, or no such filter."""
    if (isinstance(edit, Add) and not edit.claim.is_kept) or is_running(name):
        return None
    if isinstance(edit, Add) and edit.claim.listing == DENY and not force and (session := lockout.session()):
        for target in targets:
            if isinstance(target, Prefix) and target.covers(session.client):
                raise session.refusal(f"{name} would drop it from its next start")
    if (altered := kept_changes.change_stopped(name, targets, edit)) is None:
        return None
    notice = f"{name} is not running, so only the entries that are kept for its next start were changed"
    return Outcome([notice, *_not_found(targets, altered, edit)])
