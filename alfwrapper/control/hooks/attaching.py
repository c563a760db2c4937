"""What `attach` does for a unit: as its hook or companion when it starts, and for `protect` while it runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial

from ...enforce import metadata, running
from ...enforce.stored import last_good
from ...enforce.targets import cgroup
from ...enforce.targets.adoption import OpenSockets
from ...enforce.targets.base import Job, Name, RunningFilter, Site, Survey
from ...errors import Error, warn
from ...kernel import cgroups, processes, sockets
from ...systemd import checks, companion, manager, own_unit, steering
from ...systemd.manager import UnitProperties
from ..apply import Caution, apply
from ..guard_and_detach import Guard, detach
from ..new_rules import set_rules


def in_namespace_of(path: str) -> AbstractContextManager[None]:
    """For a look at a service's listeners, which are in the network namespace of its processes."""
    others = [] if not path or os.getpid() in (pids := cgroups.processes(path)) else pids
    return processes.network_of(others[0] if others else 0)


def _in_configured_namespace(service: UnitProperties, path: str) -> AbstractContextManager[None]:
    """Where the rules' interface names and knocks belong. The unit says so, since a process could make its own."""
    named, is_private = service.value("NetworkNamespacePath"), service.value("PrivateNetwork") == "yes"
    if not (named or is_private) or os.getpid() in cgroups.processes(path):
        return nullcontext()
    if named:
        return processes.network_at(named)
    if not companion.is_required_by(unit := service.read()):
        return in_namespace_of(path)
    companion.require_reachable_network(unit)
    return nullcontext()


def require_covered(job: Job, path: str, beside: Sequence[OpenSockets] = ()) -> None:
    """A filter on a cgroup misses the sockets that its processes hold, but that were created outside it."""
    ids, inodes = cgroups.ids(path), set[int]()
    for pid in cgroups.processes(path):
        with suppress(OSError):
            inodes.update(sockets.open_in(pid))
    held = (entry for entry in Survey().listeners.values() if entry.inode in inodes and entry.is_unconnected)
    foreign = [entry for entry in held if entry.cgroup not in ids and job.policy.section(entry.slot).filters_incoming]
    covered = {sockets.cookie(sock) for site in beside for sock in site.given}
    with suppress(Error):  # This process may not see filters.
        covered.update(entry.cookie for each in (running.every() if foreign else ()) for entry in each.listeners)
    for entry in (entry for entry in foreign if entry.cookie not in covered):
        cause = f"{entry.endpoint} was created outside {path}, so a filter there would not cover it"
        raise Error(f"{cause}; restart the program inside the cgroup, or filter that socket with `attach --pid`")


def is_filtered(unit: UnitProperties) -> bool:
    return all(map(sockets.is_filtered, manager.unit_sockets(unit, anywhere=True)))


def _borrowers(job: Job, units: list[UnitProperties]) -> dict[UnitProperties, bool]:
    """Those of a service's socket units that take its rules, and whether each has a filter already."""
    found = {}
    for unit in units:
        if unit.value("Accept") == "yes":
            checks.require_rules_before_connection(job.origin.read_unit(), unit.read())
        has_filter = is_filtered(unit)
        if has_filter and unit.read().has_our_section:
            continue
        if job.policy.outgoing and not all(address.tcp for address in unit.addresses()):
            warn(f"outgoing rules do not cover what the service sends through the UDP sockets of {unit.name}")
        if has_filter or any(part.filters_incoming for part in job.policy.parts):
            found[unit] = has_filter
    return found


def filter_service(
    job: Job,
    service: UnitProperties,
    units: list[UnitProperties],
    path: str,
    caution: Caution,
    name: str | None = None,
    remember: bool = True,
) -> None:
    """Put a service's rules on some of its socket units and on its cgroup, if `path` names one, in one change."""

    def put_on(borrowers: list[UnitProperties]) -> None:
        with ExitStack() as copies:  # They would keep the ports taken if the socket units had to be restarted.
            lent = []
            for unit in borrowers:
                given = [copies.enter_context(sock) for sock in manager.unit_sockets(unit)]
                lent.append(OpenSockets(given, Name.of(None, "", unit.name), unit=unit.name))
            sites: list[Site] = [*lent]
            if path:
                namespace = partial(_in_configured_namespace, service, path)
                sites.append(cgroup.Cgroup(path, Name.of(name, service.name), namespace=namespace))
                with namespace():
                    require_covered(job, path, lent)
            set_rules(job, sites, caution, remember=remember)

    cgroup.require_supported(job.policy)
    borrowers = _borrowers(job, units)
    try:
        put_on(list(borrowers))
    except Error as error:
        # A socket that cannot take the new rules is still filtered, so it must not keep its service from starting.
        if caution is not Caution.STARTING or not path or not any(borrowers.values()):
            raise
        put_on([unit for unit, has_filter in borrowers.items() if not has_filter])
        for unit in (unit for unit, has_filter in borrowers.items() if has_filter):
            warn(f"{unit.name} keeps its earlier rules: {error}")


def job_of(unit: UnitProperties, caution: Caution = Caution.STARTING) -> Job:
    policy = last_good.read(unit.origin(), unit.name, falls_back=caution is Caution.STARTING)
    return Job(policy, unit.origin(), unit.name)


def attach_service(service: UnitProperties, name: str | None, caution: Caution, path: str = "") -> None:
    """As a hook, or as the companion, which gives the `path` of the cgroup to come."""
    job, units = job_of(service, caution), [unit for unit in service.socket_units if unit.active]
    # As the hook of one of those units, it must leave the rest alone: they may be starting too.
    if starting := [unit for unit in units if unit.name == own_unit.socket_name()]:
        filter_service(job, service, starting, "", caution)
    elif path := path or service.cgroup():
        filter_service(job, service, units, path, caution, name)
    else:
        raise Error(f"{service.name} is not running; start it, or run `alfwrapper protect {service.name} RULES`")


def attach_unit(unit_name: str, name: str | None, caution: Caution) -> None:
    unit = UnitProperties(unit_name)
    if unit.name.endswith(".service"):
        attach_service(unit, name, caution)
        return
    checks.require_no_stray_rules(parsed := unit.read())
    if caution is not Caution.STARTING and not parsed.rule_lines() and (lender := checks.lender(parsed)):
        # By hand, do what its hook does. A filter in the socket's own name would miss the service's changes.
        service = UnitProperties(lender.name)
        filter_service(job_of(service, caution), service, [unit], "", caution)
        return
    job = job_of(unit, caution)
    if job.policy.filter:
        from ...bpf.own_filter import require_trusted

        require_trusted(job.policy, steering.service_user(parsed))
    set_rules(job, [OpenSockets(manager.unit_sockets(unit), Name.of(name, unit.name))], caution)


def filters_from(unit: str, path: str) -> list[RunningFilter]:
    """What a cgroup has from a unit: a service's own filter, or the guards of a socket unit."""
    found = []
    for each in cgroup.filters_on(path):
        with suppress(Error):
            if metadata.read(each.loaded).unit == unit:
                found.append(each)
    return found


def guard(unit: UnitProperties, service: UnitProperties, path: str) -> None:
    """Keep the service of a filtered socket unit from binding the same ports by itself."""
    failure = f"if {service.name} binds a port of {unit.name}"
    # Without cgroup v2 there is no path, and mount_point() says so.
    step = Guard(manager.unit_sockets(unit, anywhere=True), lambda: cgroups.mount_point() and path, failure)
    apply(lambda: [step], Caution.STARTING)
    # With processes left over from an earlier run, the cgroup still has the guard of sockets that have closed.
    if step.guarded:
        with suppress(Error, OSError):
            detach(lambda: (each for each in filters_from(unit.name, path) if each.loaded.id not in step.guarded))


def verify(unit_name: str) -> None:
    """As a hook of the socket's service, this also keeps that service from binding the same ports by itself."""
    unit = UnitProperties(unit_name)
    if not unit.name.endswith(".socket"):
        raise Error(f"--verify is for socket units; for {unit.name}, see `alfwrapper audit`")
    manager.verify(unit)
    if (name := own_unit.name()) and unit.value("Accept") != "yes":
        service = UnitProperties(name)
        guard(unit, service, service.cgroup() if cgroups.is_mounted() else "")
