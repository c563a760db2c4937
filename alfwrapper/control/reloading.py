"""Reads the rules of running filters again, and swaps them in."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ..enforce import metadata
from ..enforce.metadata import Metadata
from ..enforce.stored import last_good
from ..enforce.targets.base import Job, RunningFilter
from ..errors import Error, NeedsRestart
from ..rules import review
from ..rules.files import FileReader
from ..rules.model import Policy
from ..systemd import checks
from ..systemd.origin import RULES_STAMP, TRIAL_FOLDER, Origin
from . import as_loaded, left_out, staleness
from .apply import Caution, Step, apply
from .new_rules import NewRules
from .repair import repair

_TRIES = 5


class _Outdated(Exception):
    """The files have changed since they were read, or another command has given a filter other ones."""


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


class _Candidate(NamedTuple):
    known: Metadata  # What it is to replace.
    rules: NewRules
    reads_files: bool  # Otherwise it only has new copies of the sets.

    def is_for(self, other: Metadata) -> bool:
        return other.origin == self.known.origin and (self.reads_files or other.stamps == self.known.stamps)

    def require_current(self) -> None:
        policy, origin, _ = self.rules.job
        if self.reads_files and any(staleness.changed_files(origin, policy.files.stamps, [*policy.address_sets])):
            raise _Outdated


def _read(filters: list[RunningFilter], reads_files: bool) -> list[_Candidate]:
    """As a rule, the filters of one service have one origin, and its files are parsed once."""
    found: list[_Candidate] = []
    for known in (metadata.read(each.again().loaded) for each in filters):
        if not any(each.is_for(known) for each in found):
            unit = known.origin.unit if known.unit and known.origin.unit.endswith(".service") else known.unit
            if reads_files:
                policy = known.origin.read(FileReader(known.stamps, known.reading.purpose), {*known.reading.slots})
            else:
                policy = as_loaded.read(known)
            found.append(_Candidate(known, NewRules(Job(policy, known.origin, unit)), reads_files))
    return found


def _steps(filters: list[RunningFilter], candidates: list[_Candidate]) -> list[Step]:
    filters[:], steps = repair(each.again() for each in filters), []
    known = [metadata.read(each.loaded) for each in filters]
    if not all(any(candidate.is_for(each) for candidate in candidates) for each in known):
        raise _Outdated
    for candidate in candidates:
        candidate.require_current()  # Otherwise a slow reload could undo a later one.
        if own := [each for each, its in zip(filters, known) if candidate.is_for(its)]:
            _require_outgoing_enforced(candidate.rules.job, own)
            steps += candidate.rules.steps(own)
    return steps


def _reload(filters: list[RunningFilter], caution: Caution, done: list[Job]) -> None:
    """A path unit misses changes that are made during a reload, so this repeats until the files stay the same."""
    for _ in range(_TRIES):
        with suppress(_Outdated):
            candidates = _read(filters, reads_files=caution is not Caution.UNATTENDED)
            try:
                apply(lambda: _steps(filters, candidates), caution)  # noqa: B023
            except NeedsRestart as error:
                for job in (each.rules.job for each in candidates if caution is Caution.FORCED):
                    last_good.remember(job.policy, job.unit)  # Otherwise the restart would refuse what was forced.
                    if job.unit:
                        raise Error(f"{error}, and that restart will apply the forced rules") from None
                raise
            done[:] = [each.rules.job for each in candidates]
            for each in candidates:
                each.require_current()
            return
    if not done:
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
    applied: list[Job] = []
    try:
        unfiltered = left_out.units(filters)  # The new table will not name them.
        _reload(filters, caution, applied)
    except (Error, OSError) as error:
        message = f"{error}; {'the last good' if applied else 'the old'} rules stay in force"
        for each in filters:
            staleness.record_failure(each, message)
        raise Error(message) from None
    if unfiltered:
        left_out.catch_up(unfiltered, filters)
    policy, origin, unit = applied[0]
    policy.warnings += [*policy.files.problems, *review.surprises(policy), *review.at_start(policy)]
    for part in (part for part in policy.parts if part.dry_run):
        where = f" on port {part.ports}" if part.ports else ""
        policy.warnings.append(f"this is a dry run, so nothing is dropped{where}")
    if policy.outgoing and policy.outgoing_dry_run and not policy.dry_run:
        policy.warnings.append("the outgoing rules are a dry run, so no destination is refused")
    for path in policy.files.stamps.get(RULES_STAMP) or ():
        if path.startswith(f"{TRIAL_FOLDER}/"):
            policy.warnings.append(f"a trial is running, so the rules come from {path}, and not from that file in /etc")
    if origin.unit and _has_moved_sockets(filters[0], origin):
        policy.warnings.append(f"a change to the Listen lines needs `systemctl restart {unit}`")
    return policy
