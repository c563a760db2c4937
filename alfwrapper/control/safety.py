"""What new rules are checked for, whichever command brings them: an opened port, and a lock-out."""

from __future__ import annotations

from typing import Callable

from ..enforce import metadata, openings
from ..enforce.judge import Judge
from ..enforce.targets.base import Connection, RunningFilter
from ..errors import Error
from ..rules import opening
from ..rules.model import Policy
from ..rules.opening import Outline
from ..rules.reading import Reading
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


def check_new_filter(policy: Policy, affects: Callable[[Connection], bool], caution: Caution) -> None:
    if caution in _ATTENDED and policy.machine:
        from . import logins

        logins.check_machine(policy, None)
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
        logins.check_machine(policy, current.loaded)
    elif (session := lockout.session()) and current.affects(session):
        lockout.check_rules(session, policy, current.loaded)
    logins.check_opening_kept(current.loaded, openings.enforced_slots(metadata.of(policy, *judge.metadata[:2])))
