"""Brings one container's filters in line with its rules."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ...addresses import values
from ...bpf import finding
from ...containers.model import Container, Inspected
from ...containers.source import Source
from ...enforce import metadata
from ...enforce.targets.base import Job, Name
from ...enforce.targets.container import Inside, Outside, filters_inside, source_of
from ...errors import Error, NeedsRestart, warn
from ...kernel import cgroups, diag, sockets
from ...rules.model import Policy
from ...systemd import machine_unit
from ...systemd.origin import CONTAINER, Origin
from ..apply import Caution, Step, apply
from ..guard_and_detach import Detach
from ..new_rules import NewRules
from . import gate, rules_file


class Unenforceable(Error):
    """The fault is in a container's rules, or in how it is run."""


class _Outdated(Exception):
    """The rules have changed since they were read."""


def is_machine_closed() -> bool:
    """A dry run closes nothing. If the machine's filter failed to start, its containers are closed all the same."""
    if loaded := finding.machine():
        with suppress(Error):
            return not metadata.read(loaded).plain.dry_run
        return True
    return machine_unit.is_enabled() and not machine_unit.is_turned_off()


def origin_of(container: Container, is_outer: bool = False) -> Origin:
    return Origin([(CONTAINER, Source(container, is_machine_closed(), is_outer).to_json())], "/")


@contextmanager
def _blaming_the_rules() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Unenforceable(str(error)) from None


def _job(container: Container, is_outer: bool = False) -> Job | None:
    origin = origin_of(container, is_outer)
    with _blaming_the_rules():
        if not is_outer:
            rules_file.require_no_opening(container.unit)
        return Job(origin.read(), origin, container.unit) if origin.settings() else None


def _name(container: Container, suffix: str = "") -> Name:
    """No container has an @ in its name."""
    text = container.unit if container.name in ("machine", "containers") else container.name
    return Name(values.as_name(text)[: 56 - len(suffix)] + suffix)


def put(container: Container, path: str, listeners: list[socket.socket], caution: Caution) -> Policy | None:
    """`path` is its cgroup, and `listeners` are the host's sockets for it. Returns its rules, if it has any."""

    def steps() -> Iterator[Step]:
        if origin_of(container).settings() != settings:  # Otherwise a slow hook could undo a later `protect`.
            raise _Outdated
        yield from inner.steps() if inner else map(Detach, filters_inside(path))
        yield from outer.steps() if outer else ()

    while True:
        with _blaming_the_rules():
            settings = origin_of(container).settings()
        inside = Inside(path, _name(container)) if (job := _job(container)) else None
        inner, outer = NewRules(job, [inside]) if job and inside else None, None
        if listeners and (on_host := _job(container, is_outer=True)):
            outer = NewRules(on_host, [Outside(listeners, _name(container, "@host"), inside)])
        try:
            with suppress(_Outdated):
                apply(steps, caution)
                break
        except NeedsRestart as error:
            raise Error(f"{error}; stop the container, run this again, and start it") from None
    for warning in job.policy.warnings if job else ():
        warn(f"{container.name}: {warning}")
    return job.policy if job else None


def cgroup_of(found: Inspected) -> str:
    """Empty unless it runs in its scope."""
    above, scope, _ = f"{cgroups.name_of(found.pid)}/".partition(f"/{found.container.scope}/")
    return cgroups.folder_of(above + scope) if found.pid and scope else ""


def host_sockets(found: Inspected, docker: str) -> dict[int, tuple[diag.Entry, int, int]]:
    """By inode: each socket for a published port, a process that holds it, and its descriptor there.

    `docker` is the cgroup of Docker's service. Two of its containers can have one port, on different addresses.
    """
    is_docker, ports = found.container.runtime == "docker", found.container.ports or ()
    wanted = {(port.slot, port.host if is_docker else "") for port in ports}
    entries = {
        each.inode: each
        for each in (diag.listeners() if wanted and found.pid else ())
        if each.is_unconnected and (each.slot, each.endpoint.host if is_docker else "") in wanted
    }
    held = {}
    for pid in (cgroups.processes(docker) if is_docker and docker else [found.monitor]) if entries else ():
        with suppress(OSError):
            held.update(
                {inode: (entries[inode], pid, fd) for inode, fd in sockets.open_in(pid).items() if inode in entries}
            )
    return held


def put_on(found: Inspected, docker: str, caution: Caution) -> Policy | None:
    """A stopped container's rules are only checked. A proxy's port opens last, once it has the rules."""
    if not (path := cgroup_of(found)):
        job = _job(found.container)
        return job and job.policy
    with ExitStack() as copies:
        listeners = []
        for entry, pid, fd in host_sockets(found, docker).values():
            if sockets.cookie(sock := copies.enter_context(sockets.take(pid, fd))) != entry.cookie:
                raise Error(f"{entry.endpoint} has just closed; try again")
            listeners.append(sock)
        policy = put(found.container, path, listeners, caution)
        if listeners and found.container.runtime == "docker":
            gate.open_for(docker, map(sockets.cookie, listeners))
    return policy


def is_in_line(found: Inspected) -> bool:
    """Whether a container runs with the filter that it would get now, or does not run."""
    with suppress(Error, OSError):
        path, origin = cgroup_of(found), origin_of(found.container)
        wanted = [origin.container] if origin.settings() and found.pid else []
        return [source_of(each.loaded) for each in (filters_inside(path) if path else ())] == wanted
    return False
