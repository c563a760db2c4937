"""Reads the rules of running filters again, and swaps them in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import NamedTuple

from ..bpf import layouts
from ..bpf.image import TableImage
from ..bpf.kernel_filter import KernelFilter
from ..enforce import files, metadata
from ..enforce.running import RunningFilter, find_all
from ..enforce.stored import last_good
from ..enforce.targets import creation, swapping
from ..enforce.targets.cgroup import CgroupTarget, require_supported
from ..errors import Error
from ..kernel import bpf, cgroups, privileges
from ..rules import review
from ..rules.model import Place, Policy
from ..rules.opening import opens_to_everyone
from ..systemd import checks
from ..systemd.origin import RULES_STAMP, TRIAL_FOLDER, Origin
from . import lockout, staleness

_TRIES = 5


class Caution(Enum):
    FORCED = auto()
    ASKED_FOR = auto()
    UNATTENDED = auto()  # For a new copy of a set, when nobody has asked for the other changes.


class _Candidate(NamedTuple):
    """New rules for one filter, ready to be swapped in."""

    origin: Origin
    unit: str
    policy: Policy
    image: TableImage

    def is_outdated(self) -> bool:
        return any(staleness.changed_files(self.origin, self.policy.files.stamps, list(self.policy.address_sets)))


def _read(filters: list[RunningFilter]) -> list[_Candidate]:
    """The filters of one service have the same origin, so its files are parsed once."""
    candidates: list[_Candidate] = []
    for each in filters:
        known = metadata.read(each.loaded)
        policy = next((other.policy for other in candidates if other.origin == known.origin), None)
        policy = policy or known.origin.read()
        candidates.append(
            _Candidate(known.origin, known.unit, policy, metadata.image(policy, known.origin, known.unit))
        )
    return candidates


def _is_still_on(cgroup: str, loaded: KernelFilter) -> bool:
    """Another filter may have taken its place. False also if this user cannot tell."""
    with suppress(OSError, Error):
        attached = bpf.Program.every(bpf.attached_ids(cgroups.open_folder(cgroup), bpf.INGRESS))
        return any(loaded.id in program.map_ids() for program in attached)
    return False


def _current(running: RunningFilter) -> RunningFilter:
    """Finding a filter again means looking at all of them, which `reload --all` cannot afford for each."""
    in_force = int.from_bytes(running.loaded["rules"].get(layouts.FIRST) or b"", "little")
    is_same = "table" in running.loaded and running.loaded["table"].id == in_force
    if is_same and isinstance(running.target, CgroupTarget):
        is_same = _is_still_on(running.target.path, running.loaded)
    return running if is_same else running.again()


@contextmanager
def _locked(filters: list[RunningFilter], purpose: str) -> Iterator[None]:
    """Also brings the list up to date, since another command may have held the lock."""
    with ExitStack() as locks:
        for _, each in sorted({each.name: each for each in filters}.items()):
            locks.enter_context(files.locked(each.loaded, purpose))
        filters[:] = map(_current, filters)
        yield


def _is_on_a_cgroup_alone(running: RunningFilter) -> bool:
    """Such a filter is not locked, so a reload can put one with other code in its place."""
    return isinstance(running.target, CgroupTarget) and not running.target.is_guard


def _require_outgoing_enforced(running: RunningFilter, candidate: _Candidate) -> None:
    service = candidate.origin.unit
    if not candidate.policy.outgoing or any(target.place == Place.CGROUP for target in running.targets):
        return
    why = f"{running.name} filters only sockets, so it cannot enforce this; put the rule on the whole service"
    if service.endswith(".service"):
        from ..systemd.manager import UnitProperties
        from .hooks.attaching import cgroup_of

        if any(map(_is_on_a_cgroup_alone, find_all(running.name))) or not cgroup_of(UnitProperties(service)):
            return  # If the service is stopped, its next start will read the rules.
        why = f"{service} has no filter in this network namespace to enforce this; run `systemctl restart {service}`"
    candidate.policy.refuse(lambda rule: rule.is_outgoing, why)


def _prepare(running: RunningFilter, candidate: _Candidate) -> None:
    """Refuse rules that this filter cannot enforce, and do what is slow before the write lock is taken."""
    _require_outgoing_enforced(running, candidate)
    if not _is_on_a_cgroup_alone(running):
        swapping.require_no_restart(running, candidate.policy)
        return
    require_supported(candidate.policy)
    if privileges.can_load() and not set(candidate.policy.kinds) <= set(running.loaded.label.kinds):
        creation.precompile(candidate.policy, ["cgroup"])


def _starts_a_dry_run(running: RunningFilter, policy: Policy) -> bool:
    dry = {str(each.ports) for each in metadata.read(running.loaded).sections if each.facts.dry_run}
    return any(part.dry_run and str(part.ports) not in dry for part in policy.parts)


def _check(running: RunningFilter, candidate: _Candidate, caution: Caution) -> None:
    if caution is Caution.FORCED:
        return
    if caution is Caution.UNATTENDED and _starts_a_dry_run(running, candidate.policy):
        raise Error(f"its rules now ask for a dry run; if that is meant, run `alfwrapper reload {running.name}`")
    if opens_to_everyone(running, candidate.policy, candidate.image):
        cause = "these rules would open a closed port: every unlisted address would pass, also after a restart"
        raise Error(f"{cause}; add Deny=any, or use --force")
    if session := lockout.session():
        lockout.check_reload(session, running, candidate.policy)


def _reload(filters: list[RunningFilter], caution: Caution, applied: dict[int, _Candidate]) -> None:
    """A path unit misses changes that are made during a reload, so this repeats until the files stay the same.

    `deny` needs the write lock too, so that is not held while files are parsed.
    """
    for _ in range(_TRIES):
        candidates = _read(filters)
        if any(candidate.is_outdated() for candidate in candidates):
            continue
        for each, candidate in zip(filters, candidates):
            _prepare(each, candidate)
        with _locked(filters, "write"):
            pairs = list(zip(filters, candidates))
            if any(metadata.read(each.loaded).origin != candidate.origin for each, candidate in pairs):
                continue  # Another command has given it other rules meanwhile.
            for each, candidate in pairs:
                _check(each, candidate, caution)
            for number, (each, candidate) in enumerate(pairs):
                filters[number] = swapping.replace(each, candidate.policy, candidate.image)
                applied[number] = candidate
        for unit, policy in {candidate.unit: candidate.policy for candidate in candidates}.items():
            last_good.remember(policy, unit)
        if not any(candidate.is_outdated() for candidate in candidates):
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
    """Rules that one of the filters must refuse change none of them. It returns the first one's rules."""
    for each in filters:
        if not each.is_own:
            raise Error(f"{each.name}: root does not read files that another user names; reload it as that user")
    filters = list(filters)
    applied: dict[int, _Candidate] = {}
    with _locked(filters, "reload"):
        try:
            _reload(filters, caution, applied)
        except (Error, OSError) as error:
            message = f"{error}; {'the last good' if applied else 'the old'} rules stay in force"
            for each in filters:
                staleness.record_failure(each.loaded, message)
            raise Error(message) from None
    policy = applied[0].policy
    policy.warnings += [*review.surprises(policy), *review.at_start(policy)]
    for part in policy.parts:
        if part.dry_run:
            where = f" on port {part.ports}" if part.ports else ""
            policy.warnings.append(f"this is a dry run, so nothing is dropped{where}")
    for path in policy.files.stamps.get(RULES_STAMP) or ():
        if path.startswith(f"{TRIAL_FOLDER}/"):
            policy.warnings.append(f"a trial is running, so the rules come from {path}, and not from that file in /etc")
    for number, candidate in applied.items():
        if candidate.origin.unit and _has_moved_sockets(filters[number], candidate.origin):
            policy.warnings.append(f"a change to the Listen lines needs `systemctl restart {candidate.unit}`")
    return policy
