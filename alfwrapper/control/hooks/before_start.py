"""What a service's companion does: it makes the service's cgroup and filters it, before the service starts.

It runs in a unit of its own, so nothing that the service can write or set has a say in it.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...enforce.stored.copies import Copies
from ...errors import Error, say
from ...kernel import cgroups
from ...systemd import checks, companion, manager, names
from ...systemd.manager import UnitProperties
from ..apply import Caution
from . import attaching, future_cgroup

_ATTEMPTS = 30


def _await_turn(name: str) -> UnitProperties:
    """Wait until the service has stopped, and has nothing to wait for but us.

    Then its sockets listen, and the mounts and services that provide its lists are up, as for a hook.
    """
    while True:
        began, service = time.monotonic(), UnitProperties(name)
        if service.is_running:
            must_wait = service.value("ActiveState") == "deactivating"
        else:
            jobs = manager.units_with_jobs()
            busy = jobs.keys() - {companion.name_for(service.name)}
            must_wait = service.name in busy and not busy.isdisjoint(service.words("After"))
            # The clean-up of an earlier start must not remove our cgroup. systemd begins no other while we run.
            must_wait |= jobs.get(companion.cleanup_for(service.name), False)
        if not must_wait:
            return service
        # In proportion to the time that asking took, so that a slow machine is not kept busy.
        time.sleep(min(0.05 + 3 * (time.monotonic() - began), 3))


def _attaches_own_rules(socket: UnitProperties) -> bool:
    unit = socket.read()
    return socket.active and (checks.has_hook(unit) or (unit.has_our_section and not checks.service_reads_rules(unit)))


@contextmanager
def _made_ready(service: UnitProperties) -> Iterator[str]:
    """The cgroup for the service's start. Filter it inside the block."""
    path = future_cgroup.path_for(service)
    companion.remove_link(service.name)
    with suppress(FileExistsError):
        os.mkdir(path, 0o755)
    try:
        if service.value("ControlGroup"):
            future_cgroup.hold(service.name, path)
        yield path
    except BaseException:
        if not cgroups.is_populated(path):
            cgroups.remove(path)
        raise
    future_cgroup.mark(service.name, path)


def _prepare(service: UnitProperties) -> str:
    """Returns the cgroup that must still be there when the service starts, if there is one."""
    unit = service.read()
    sockets = [each for each in service.socket_units if _attaches_own_rules(each)]
    has_rules = not sockets or unit.has_our_section or bool(Copies(service.name).rules())
    name = checks.chosen_name(unit) or None
    if service.is_running:  # `systemctl start` runs us even then. It is no reload, so a filter keeps its rules.
        if has_rules and (path := service.cgroup()) and not attaching.filters_from(service.name, path):
            attaching.attach_service(service, name, Caution.STARTING)
        return ""
    for each in sockets:
        manager.verify(each)
    guarded = [each for each in sockets if each.value("Accept") != "yes"]
    if not has_rules and not cgroups.is_mounted():  # Sockets can be filtered without it.
        for each in guarded:
            attaching.guard(each, service, "")
        future_cgroup.mark(service.name, "/")
        return ""
    with _made_ready(service) as path:
        if has_rules:
            attaching.attach_service(service, name, Caution.STARTING, path)
        for each in guarded:
            attaching.guard(each, service, path)
    return path


def _run_of(service: UnitProperties) -> tuple[object, ...]:
    return service.is_running, *map(service.value, ("InvocationID", "ControlGroup", "Slice"))


def _attempt(name: str) -> bool:
    """False if the service stopped, started or lost its cgroup meanwhile."""
    service = _await_turn(name)
    if not service.name.endswith(".service"):
        raise Error(f"--before-start is for services, and {service.name} is none; write alfwrapper@%n.service")
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Stopped halfway, it would leave a cgroup.
    try:
        path = _prepare(service)
        number = os.stat(path).st_ino if path else 0
    except (Error, OSError):
        if _run_of(UnitProperties(name)) == _run_of(service):
            raise
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return _run_of(_await_turn(name)) == _run_of(service) and (not path or cgroups.exists(path, number))


def _prepare_patiently(name: str) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            if _attempt(name):
                return
        except manager.SystemctlFailed:
            if not attempts_left or not os.path.isdir("/run/systemd/system"):
                raise
            time.sleep(0.5)  # The manager may be executing itself anew.
    raise Error(f"{name} keeps starting and stopping while its filter is attached; start it again")


def prepare(name: str) -> None:
    try:
        _prepare_patiently(name)
    except Error as error:
        # A failed companion would keep a connection's service loaded, and so use up one of MaxConnections= for good.
        service = UnitProperties(name)
        accepts = (each.value("Accept") == "yes" for each in service.socket_units)
        if service.is_running or not service.value("Job") or not (names.is_for_one_connection(name) or any(accepts)):
            raise
        manager.systemctl("cancel", service.value("Job"))
        if UnitProperties(name).value("Job"):
            raise
        say(f"{name} is not started: {error}")
