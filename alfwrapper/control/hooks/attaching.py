"""What `attach` does for a unit: as its hook or companion when it starts, and for `protect` while it runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from ...addresses import values
from ...enforce import metadata, running
from ...enforce.stored import last_good
from ...enforce.targets import adoption, cgroup
from ...enforce.targets.base import Job
from ...errors import Error, collected_warnings, warn
from ...kernel import cgroups, namespaces, sockets
from ...systemd import checks, companion, manager, own_unit, steering
from ...systemd.manager import UnitProperties


def cgroup_of(service: UnitProperties) -> str:
    """Empty for a unit that has no processes, unless its companion has made a cgroup for a start."""
    if name := service.value("ControlGroup"):
        return path if os.path.isdir(path := cgroups.folder_of(name)) else ""
    path = os.path.realpath(companion.link_for(service.name))
    return path if cgroups.is_below_root(path) else ""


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
    """For a look at a service's listeners, which are in the network namespace of its processes."""
    others = [] if not path or os.getpid() in (pids := cgroups.processes(path)) else pids
    with namespaces.network_of(others[0] if others else 0):
        yield


def in_configured_namespace(service: UnitProperties, path: str) -> AbstractContextManager[None]:
    """Where the rules' interface names and knocks belong. The unit says so, since a process could make its own."""
    if os.getpid() in cgroups.processes(path):
        return nullcontext()
    if named := service.value("NetworkNamespacePath"):
        return namespaces.network_at(named)
    if service.value("PrivateNetwork") == "yes":
        unit = service.origin().read_unit()
        if not companion.is_required_by(unit):
            return in_namespace_of(path)
        companion.require_reachable_network(unit)
    return nullcontext()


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


def attach_service(service: UnitProperties, name: str | None = None, is_hook: bool = True, path: str = "") -> None:
    """Filter whatever is up of a service: its socket units and its cgroup. `path` is that of a cgroup to come."""
    origin = service.origin()
    # `protect` has judged its new rules strictly, and going back to earlier ones must forgive as a start does.
    with nullcontext() if is_hook else collected_warnings():
        policy = last_good.read(origin, service.name)
    cgroup.require_supported(policy)
    job = Job(policy, origin, name or values.as_name(service.name.removesuffix(".service")), bool(name), service.name)
    units = [unit for unit in socket_units(service) if unit.active]
    for unit in (unit for unit in units if unit.value("Accept") == "yes"):
        checks.require_rules_before_connection(origin.read_unit(), unit.origin().read_unit())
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
        if path := path or cgroup_of(service):
            with in_configured_namespace(service, path):
                attach_cgroup(job, path)
        elif is_hook:
            raise Error(f"{service.name} is not running; start it, or run `alfwrapper protect {service.name} RULES`")
    if is_hook:
        last_good.remember(policy, service.name)


def attach_unit(unit_name: str, name: str | None) -> None:
    unit = UnitProperties(unit_name)
    if unit.name.endswith(".service"):
        attach_service(unit, name)
        return
    origin = unit.origin()
    checks.require_no_stray_rules(origin.read_unit())
    policy = last_good.read(origin, unit.name)
    if policy.filter:
        from ...bpf.own_filter import require_trusted

        require_trusted(policy, steering.service_user(origin.read_unit()))
    job = Job(policy, origin, name or values.as_name(unit.name.removesuffix(".socket")), bool(name), unit.name)
    adoption.adopt(job, manager.unit_sockets(unit))
    last_good.remember(policy, unit.name)


def _guard(unit: UnitProperties, path: str) -> None:
    cgroups.mount_point()  # Without cgroup v2 there is no path, and this says so.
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


def guard(unit: UnitProperties, service: UnitProperties, path: str) -> None:
    """Keep the service of a filtered socket unit from binding the same ports by itself."""
    try:
        _guard(unit, path)
    except (Error, OSError) as error:
        warn(f"if {service.name} binds a port of {unit.name} by itself, that socket will have no filter: {error}")


def verify(unit_name: str) -> None:
    """As a hook of the socket's service, this also keeps that service from binding the same ports by itself."""
    unit = UnitProperties(unit_name)
    if not unit.name.endswith(".socket"):
        raise Error(f"--verify is for socket units; for {unit.name}, see `alfwrapper audit`")
    manager.verify(unit)
    if (name := own_unit.name()) and unit.value("Accept") != "yes":
        service = UnitProperties(name)
        guard(unit, service, cgroup_of(service) if cgroups.is_mounted() else "")
