"""Reads the rules of running filters again, and swaps them in."""

from __future__ import annotations

from contextlib import suppress

from ..enforce import metadata
from ..enforce.targets.base import Job, RunningFilter
from ..errors import Error
from ..rules import review
from ..rules.model import Policy
from ..systemd import checks
from ..systemd.origin import RULES_STAMP, TRIAL_FOLDER, Origin
from . import staleness
from .apply import Caution, Step, apply
from .new_rules import NewRules
from .repair import repair

_TRIES = 5


class _Outdated(Exception):
    """The files have changed since they were read, or another command has given a filter other ones."""


def _require_current(rules: NewRules) -> None:
    policy, origin, _ = rules.job
    if any(staleness.changed_files(origin, policy.files.stamps, list(policy.address_sets))):
        raise _Outdated


def _require_outgoing_enforced(job: Job, filters: list[RunningFilter]) -> None:
    if not job.policy.outgoing or any(each.cgroup for each in filters):
        return
    why = f"{filters[0].name} filters only sockets, so it cannot enforce this; put the rule on the whole service"
    if (service := job.origin.unit).endswith(".service"):
        from ..systemd.manager import UnitProperties

        if not UnitProperties(service).cgroup():
            return  # The service is stopped, and its next start will read the rules.
        why = f"{service} has no filter in this network namespace to enforce this; run `systemctl restart {service}`"
    job.policy.refuse(lambda rule: rule.is_outgoing, why)


def _read(filters: list[RunningFilter]) -> list[NewRules]:
    """As a rule, the filters of one service have one origin, and its files are parsed once."""
    found: list[NewRules] = []
    for known in (metadata.read(each.again().loaded) for each in filters):
        if not any(each.job.origin == known.origin for each in found):
            unit = known.origin.unit if known.unit and known.origin.unit.endswith(".service") else known.unit
            found.append(NewRules(Job(known.origin.read(), known.origin, unit)))
    return found


def _steps(filters: list[RunningFilter], candidates: list[NewRules]) -> list[Step]:
    filters[:], steps = repair(each.again() for each in filters), []
    origins = [metadata.read(each.loaded).origin for each in filters]
    if not all(origin in (each.job.origin for each in candidates) for origin in origins):
        raise _Outdated
    for rules in candidates:
        _require_current(rules)  # Otherwise a slow reload could undo a later one.
        if own := [each for each, origin in zip(filters, origins) if origin == rules.job.origin]:
            _require_outgoing_enforced(rules.job, own)
            steps += rules.steps(own)
    return steps


def _reload(filters: list[RunningFilter], caution: Caution, applied: list[NewRules]) -> None:
    """A path unit misses changes that are made during a reload, so this repeats until the files stay the same."""
    for _ in range(_TRIES):
        with suppress(_Outdated):
            candidates = _read(filters)
            apply(lambda: _steps(filters, candidates), caution)  # noqa: B023
            applied[:] = candidates
            for rules in candidates:
                _require_current(rules)
            return
    if not applied:
        raise Error("the files keep changing; write a new list beside the old one, then rename it")


def _has_moved_sockets(running: RunningFilter, origin: Origin) -> bool:
    with suppress(Error):
        unit = origin.read_unit()
        wanted = {(w.tcp, w.packed, w.port) for w in (each.endpoint for each in checks.addresses(unit))}
        actual = {(w.tcp, w.packed, w.port) for w in (entry.endpoint for entry in running.target.listeners)}
        return unit.name.endswith(".socket") and wanted != actual
    return False


def reload_together(filters: list[RunningFilter], caution: Caution) -> Policy:
    """Returns the first one's rules, with the warnings about them."""
    for each in filters:
        if not each.is_own:
            raise Error(f"{each.name}: root does not read files that another user names; reload it as that user")
    applied: list[NewRules] = []
    try:
        _reload(filters, caution, applied)
    except (Error, OSError) as error:
        message = f"{error}; {'the last good' if applied else 'the old'} rules stay in force"
        for each in filters:
            staleness.record_failure(each, message)
        raise Error(message) from None
    policy, origin, unit = applied[0].job
    policy.warnings += [*review.surprises(policy), *review.at_start(policy)]
    for part in (part for part in policy.parts if part.dry_run):
        policy.warnings.append(
            f"this is a dry run, so nothing is dropped{f' on port {part.ports}' if part.ports else ''}"
        )
    for path in policy.files.stamps.get(RULES_STAMP) or ():
        if path.startswith(f"{TRIAL_FOLDER}/"):
            policy.warnings.append(f"a trial is running, so the rules come from {path}, and not from that file in /etc")
    if origin.unit and _has_moved_sockets(filters[0], origin):
        policy.warnings.append(f"a change to the Listen lines needs `systemctl restart {unit}`")
    return policy
