"""What new rules are checked for, whichever command brings them: an opened port, and a lock-out."""

from __future__ import annotations

from typing import Callable

from ..enforce.judge import Judge
from ..enforce.targets.base import Connection, RunningFilter
from ..errors import Error
from ..rules import opening
from ..rules.model import Policy
from . import lockout
from .apply import Caution

_ATTENDED = (Caution.TYPED, Caution.RELOADED, Caution.UNATTENDED)


def check_opening(
    name: str, before: opening.Admission, policy: Policy, slots: set[int] | None, caution: Caution
) -> None:
    """`slots` are the ports that the rules are enforced on, if not all."""
    slot = opening.first_opened(before, policy, slots, unless_said=caution is Caution.TYPED)
    if slot is None:
        return
    if caution in (Caution.RELOADED, Caution.UNATTENDED):
        cause = "these rules would open a closed port: every unlisted address would pass, also after a restart"
        raise Error(f"{cause}; add Deny=any, or use --force")
    ports = policy.section(slot).ports or next((each for each in before.sections if each.covers(slot)), None)
    cause = f"{f'port {ports}' if ports else name} was closed to unlisted addresses"
    fix = "repeat the earlier rules too, or add --force"
    if caution is Caution.STARTING:
        fix = "keep an Allow= or a knock, or restart the socket"
    raise Error(f"{cause}, and the rules that replace it would open it to everyone; {fix}")


def check_new_filter(policy: Policy, affects: Callable[[Connection], bool], caution: Caution) -> None:
    if caution in _ATTENDED and (session := lockout.session()) and affects(session):
        lockout.check_rules(session, policy)


def check_new_table(policy: Policy, current: RunningFilter, caution: Caution) -> None:
    # A service whose cgroup is new starts with any rules, and so does one whose cgroup outlived its last run.
    if caution is Caution.FORCED or (caution is Caution.STARTING and not current.target.is_locked):
        return
    judge = Judge(current.loaded, {})
    dry = {str(each.ports) for each in judge.metadata.sections if each.facts.dry_run}
    if caution is Caution.UNATTENDED and any(part.dry_run and str(part.ports) not in dry for part in policy.parts):
        raise Error(f"its rules now ask for a dry run; if that is meant, run `alfwrapper reload {current.name}`")
    slots = None if current.target.covers_future_ports else {entry.slot for entry in current.listeners}
    check_opening(current.name, judge.admission(), policy, slots, caution)
    if caution in _ATTENDED and (session := lockout.session()) and current.affects(session):
        lockout.check_rules(session, policy, current.loaded)
