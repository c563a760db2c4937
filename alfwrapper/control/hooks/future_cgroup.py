"""The cgroup in which a service is about to start. systemd uses one that it finds in the right place."""

from __future__ import annotations

import os
import re
import signal
import time
from contextlib import suppress

from ...errors import Error
from ...files import ownership, storage
from ...kernel import cgroups
from ...systemd import companion, manager, names
from ...systemd.manager import UnitProperties

_CONTROLLERS = (
    "cpu", "cpuacct", "cpuset", "io", "blkio", "memory", "devices", "pids", "bpf-firewall", "bpf-devices",
    "bpf-foreign", "bpf-socket-bind", "bpf-restrict-network-interfaces",
)  # fmt: skip
_HOLDERS = "alfwrapper-start"


def folder_name(unit: str) -> str:
    """systemd puts an underscore before a name that could clash with one of the kernel's files."""
    first, _, rest = unit.partition(".")
    if first not in _CONTROLLERS:
        return f"_{unit}" if unit.startswith(("_", ".", "cgroup.")) else unit
    if "." in rest:  # As in io.podman.service. The rule for these changed after 252, and a wrong guess filters nothing.
        version = re.search(r"\d+", manager.systemctl("show", "--value", "-p", "Version"))
        if not version or 252 < int(version[0]) < 257:
            raise Error(f"{unit}: it is unclear which cgroup this systemd gives such a name; rename the unit")
        if int(version[0]) <= 252:
            return unit
    return f"_{unit}"


def _cgroup_of_slice(service: UnitProperties) -> str:
    """Most services share their companion's slice, and then systemd need not be asked."""
    name = service.value("Slice")
    is_shared = cgroups.name_of(os.getpid()) == f"/{name}/{companion.name_for(service.name)}"
    return f"/{name}" if is_shared else UnitProperties(name).value("ControlGroup")


def path_for(service: UnitProperties) -> str:
    if name := service.value("ControlGroup"):  # Processes are left over from its last run.
        return cgroups.folder_of(name)
    if not (parent := _cgroup_of_slice(service)):
        raise Error(f"{service.name} is not starting; start that, and not {companion.name_for(service.name)}")
    return os.path.join(cgroups.folder_of(parent), folder_name(service.name))


def _wait_for_start(service: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    failures = 0
    while failures < 100:  # systemctl fails while the manager executes itself anew.
        time.sleep(0.3)
        try:
            if service not in manager.units_with_jobs() or UnitProperties(service).is_running:
                return
        except Error:
            failures += 1


def hold(service: str, path: str) -> None:
    """Keep a cgroup in place until its service has started.

    systemd removes a cgroup that it knows as soon as the last leftover process ends. The filter would go with it,
    and the service would start in a new one. So a process of ours waits in there, with nothing of the service's.
    """
    os.makedirs(below := f"{path}/{_HOLDERS}", exist_ok=True)
    if not (pid := os.fork()):
        try:
            _wait_for_start(service)
        finally:
            os._exit(0)
    cgroups.move(pid, below)


def mark(service: str, path: str) -> None:
    """Let the service's AssertPathExists= pass for as long as this cgroup lasts."""
    storage.make_folder(folder := ownership.require_roots(os.path.dirname(link := companion.link_for(service))))
    os.symlink(path, draft := f"{folder}/.{os.urandom(8).hex()}")
    os.rename(draft, link)
    # With Accept=yes, each connection has a service of its own, whose name never comes again.
    for name in filter(names.is_for_one_connection, os.listdir(folder)):
        if not os.path.exists(f"{folder}/{name}"):
            companion.remove_link(name)


def _is_in_use(name: str) -> bool:
    with suppress(manager.UnknownUnit):
        service = UnitProperties(name)
        return service.is_running or bool(service.value("Job") or service.value("ControlGroup"))
    return False


def discard_if_unused(service: str) -> None:
    """systemd removes only a cgroup in which it started something. A later start would inherit this one's filter."""
    link = companion.link_for(service)
    if not os.path.islink(link) or _is_in_use(service):
        return
    path = os.readlink(link)
    companion.remove_link(service)
    # A start that skipped the companion may have passed its assertion meanwhile. From here on, none can.
    if cgroups.is_below_root(path) and not _is_in_use(service):
        cgroups.remove(path)
