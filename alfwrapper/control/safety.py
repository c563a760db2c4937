"""What new rules are checked for, whichever command brings them: an opened port, and a lock-out."""

from __future__ import annotations

import os
from typing import Callable

from ..addresses.ports import representatives
from ..bpf import finding
from ..bpf.opened import Opened
from ..enforce import metadata, openings
from ..enforce.judge import Judge
from ..enforce.metadata import Metadata
from ..enforce.targets.base import Connection, RunningFilter
from ..errors import Error
from ..rules import opening
from ..rules.model import Policy
from ..rules.opening import Outline
from ..rules.reading import Reading
from ..systemd.origin import Origin
from . import lockout
from .apply import Caution

_ATTENDED = (Caution.TYPED, Caution.RELOADED, Caution.UNATTENDED)


def check_opening(before: Outline, earlier: Reading, policy: Policy, slots: set[int] | None, typed: bool) -> None:
    """`slots` are the ports that the rules are enforced on, if not all."""
    for cause in opening.unsaid(before, policy, slots, typed):
        raise Error(cause)
    for path, size in policy.files.sizes.items():
        size.require_not_cut(path, earlier.sizes.get(path))
    if not typed:
        earlier.require_nothing_lost(policy)
    for found in policy.address_sets.values():
        earlier.require_no_lost_text(found)


def check_against_machine(policy: Policy, earlier: Metadata | None) -> None:
    """On a closed machine, a service's first rules for a port open it. So those that only deny or limit must say so."""
    if policy.machine or policy.xdp or os.geteuid() != 0 or not (machine := finding.machine()):
        return
    if metadata.read(machine).plain.dry_run:
        return
    known = metadata.of(policy, Origin([]), "")
    gained = openings.enforced_slots(known) & ~(openings.enforced_slots(earlier) if earlier else 0)
    stances = dict(zip(policy.parts, Outline.of(policy).sections))
    named = [each.ports for rules in (known, earlier) if rules for each in rules.sections if each.ports]
    for part in (policy.section(slot) for slot in sorted(policy.slots or representatives(named)) if gained >> slot & 1):
        if not stances[part].conditions and not all(map(part.says_everyone, stances[part].open_to)):
            where = f"port {part.ports}" if part.ports else "ports"
            cause = f"these rules would take the place of the machine's, and open {where} to all whom they do not deny"
            raise Error(f"{cause}; add Allow= with your clients or with any, or use --force")


def check_new_filter(policy: Policy, affects: Callable[[Connection], bool], caution: Caution) -> None:
    if caution in _ATTENDED and policy.machine:
        from . import logins

        logins.check_machine(policy, None, openings.planned())
    elif caution in _ATTENDED and (session := lockout.session()) and affects(session):
        lockout.check_rules(session, policy)


def check_new_table(policy: Policy, current: RunningFilter, caution: Caution) -> None:
    # A start has compared its rules with the last good ones. A locked socket may still have others.
    differs = policy.outgoing and policy.dry_run != policy.outgoing_dry_run
    if differs and any(each.guard and each.format < 2 for each in current.loaded.attachments):
        raise Error(f"{current.name} is too old for a dry run of one direction alone; restart it first")
    if caution is Caution.FORCED or (caution is Caution.STARTING and not current.target.is_locked):
        return
    judge = Judge(current.loaded, {})
    slots = None if current.target.covers_future_ports else {entry.slot for entry in current.listeners}
    check_opening(judge.outline(), judge.metadata.reading, policy, slots, typed=caution is Caution.TYPED)
    if caution not in _ATTENDED:
        return
    from . import logins

    if policy.machine:
        logins.check_machine(policy, current.loaded, Opened.read(current.loaded.maps))
    elif (session := lockout.session()) and current.affects(session):
        lockout.check_rules(session, policy, current.loaded)
    check_against_machine(policy, judge.metadata)
    logins.check_opening_kept(current.loaded, openings.enforced_slots(metadata.of(policy, *judge.metadata[:2])))
