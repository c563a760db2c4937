"""What `attach` does for a unit: as its hook when it starts, and for `protect` while it runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from ...errors import Error, collected_warnings, warn
from ...kernel import cgroups, namespaces, sockets
from ...parsing import values
from ...state import metadata, starting
from ...targets import adoption, cgroup, running
from ...targets.base import Job
from .. import checks, manager, own_unit
from ..manager import UnitProperties


def cgroup_of(service: UnitProperties) -> str:
    """Empty for a unit that has no processes."""
    name = service.value("ControlGroup")
    return path if name and os.path.isdir(path := cgroups.folder_of(name)) else ""


def has_ip_socket(unit: UnitProperties) -> bool:
    lines = unit.value("Listen").split(") ")
    return any(
        not line.startswith(("/", "@", "vsock")) and ("(Stream" in line or "(Datagram" in line) for line in lines
    )


def socket_units(service: UnitProperties) -> list[UnitProperties]:
    """Those that pass IP sockets to a service. Their sockets belong to their own cgroups, not to the service's."""
    found = (UnitProperties(name) for name in service.triggers if name.endswith(".socket"))
    return [unit for unit in found if has_ip_socket(unit)]


@contextmanager
def in_namespace_of(path: str) -> Iterator[None]:
    """Interface names and listeners are those of the network namespace in which the service runs."""
    others = [] if not path or os.getpid() in (pids := cgroups.processes(path)) else pids
    with namespaces.network_of(others[0] if others else 0):
        yield


def attach_cgroup(job: Job, path: str) -> str:
    """Returns the filter's name."""
    cgroups.open_folder(path)
    for entry in cgroup.foreign_listeners(path):
        if job.policy.section(entry.slot).filters_incoming:
            cause = f"{entry.endpoint} was created outside {path}, so a filter there would not cover it"
            raise Error(f"{cause}; restart the program inside the cgroup, or filter that socket with `attach --pid`")
    return cgroup.CgroupTarget.attach(job, cgroup.Cgroup(path))


def is_filtered(unit: UnitProperties) -> bool:
    return all(map(sockets.is_filtered, manager.unit_sockets(unit, anywhere=True)))


def has_own_rules(unit: UnitProperties) -> bool:
    return bool(unit.origin().read_unit().rule_lines())


def _lend_rules(job: Job, unit: UnitProperties) -> None:
    """Put a service's rules on one of its socket units."""
    if job.policy.outgoing and not all(address.tcp for address in unit.addresses()):
        warn(f"outgoing rules do not cover what the service sends through the UDP sockets of {unit.name}")
    if any(part.filters_incoming for part in job.policy.parts) or is_filtered(unit):
        named = job._replace(name=values.as_name(unit.name), name_is_chosen=False, unit=unit.name)
        adoption.adopt(named, manager.unit_sockets(unit))


def attach_service(service: UnitProperties, name: str | None = None, is_hook: bool = True) -> None:
    """Filter whatever is up of a service: its socket units and its cgroup."""
    origin = service.origin()
    # `protect` has judged its new rules strictly, and going back to earlier ones must forgive as a start does.
    with nullcontext() if is_hook else collected_warnings():
        policy = starting.read(origin, service.name)
    cgroup.require_supported(policy)
    job = Job(policy, origin, name or values.as_name(service.name.removesuffix(".service")), bool(name), service.name)
    units = [unit for unit in socket_units(service) if unit.active]
    # As the hook of one of those units, it must leave the rest alone: they may be starting too.
    starting_units = [unit for unit in units if is_hook and unit.name == own_unit.socket_name()]
    for unit in starting_units or units:
        if has_own_rules(unit) and is_filtered(unit):
            continue
        try:
            _lend_rules(job, unit)
        except Error as error:
            if starting_units or not is_hook or not is_filtered(unit):
                raise
            warn(f"{unit.name} keeps its earlier rules: {error}")
    if not starting_units:
        if path := cgroup_of(service):
            with in_namespace_of(path):
                attach_cgroup(job, path)
        elif is_hook:
            raise Error(f"{service.name} is not running; start it, or run `alfwrapper protect {service.name} RULES`")
    if is_hook:
        starting.remember(policy, service.name)


def attach_unit(unit_name: str, name: str | None) -> None:
    unit = UnitProperties(unit_name)
    if unit.name.endswith(".service"):
        attach_service(unit, name)
        return
    origin = unit.origin()
    checks.require_no_stray_rules(origin.read_unit())
    policy = starting.read(origin, unit.name)
    job = Job(policy, origin, name or values.as_name(unit.name.removesuffix(".socket")), bool(name), unit.name)
    adoption.adopt(job, manager.unit_sockets(unit))
    starting.remember(policy, unit.name)


def _guard(unit: UnitProperties, path: str) -> None:
    listeners = {sockets.cookie(sock): sockets.endpoint(sock) for sock in manager.unit_sockets(unit, anywhere=True)}
    filters = [each.loaded for each in running.own() if listeners.keys() & set(each.loaded.label.cookies)]
    if not filters:
        raise Error("its filter cannot be found from here")
    for loaded in filters:
        cgroup.guard(loaded, path, (listeners[each].slot for each in loaded.label.cookies if each in listeners))
    # With processes left over from an earlier run, the cgroup still has the guard of sockets that have closed.
    for old in cgroup.filters_on(path):
        with suppress(Error):
            if old.loaded.id not in (each.id for each in filters) and metadata.read(old.loaded).unit == unit.name:
                old.target.detach(old.loaded)


def verify(unit_name: str) -> None:
    """As a hook of the socket's service, this also keeps that service from binding the same ports by itself."""
    unit = UnitProperties(unit_name)
    if not unit.name.endswith(".socket"):
        raise Error(f"--verify is for socket units; for {unit.name}, see `alfwrapper audit`")
    manager.verify(unit)
    if (service := own_unit.name()) and unit.value("Accept") != "yes":
        try:
            _guard(unit, cgroup_of(UnitProperties(service)))
        except (Error, OSError) as error:
            warn(f"if {service} binds a port of {unit.name} by itself, that socket will have no filter: {error}")
