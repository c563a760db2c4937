"""The machine's filter. It is on the root cgroup, and judges the sockets of the namespace that it was attached from.

One more program is on that namespace itself, for the kernel's tunnels. Nothing else could hold it, so it is pinned.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...bpf import backends, finding, layouts, peers
from ...bpf.image import TableImage
from ...bpf.kernel_filter import Attachment, KernelFilter
from ...bpf.loader import Backend
from ...errors import Error
from ...kernel import cgroups, diag, privileges, processes, sockets
from .. import metadata, openings
from . import cgroup
from .base import Connection, Job, Name, RunningFilter, Site, Survey, Target

if TYPE_CHECKING:
    from ..keeper.starter import Starter

NAME = "machine"
PIN = "/sys/fs/bpf/alfwrapper-machine"
_IPV4_FRAME = bytes(12) + b"\x08\x00\x45" + bytes(49)


def _learn_namespace(backend: Backend, loaded: KernelFilter) -> None:
    loaded["home"].put(layouts.FIRST, bytes(layouts.Home(cookie=sockets.namespace())))
    backend.program(loaded, "learn").test_run(_IPV4_FRAME)


def knows_its_namespace(loaded: KernelFilter) -> bool:
    """If it does not, it filters all of them. See filters/stock/namespace.h."""
    return bool(loaded.first("home", layouts.Home).pointer)


def _watch_tunnels(backend: Backend, loaded: KernelFilter) -> None:
    """The new program is on before the earlier one is off."""
    link, draft = backend.program(loaded, "lookup").watch_lookups(), f"{PIN}-new"
    try:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        link.pin(draft)
        os.rename(draft, PIN)
    except OSError as error:
        raise Error(f"{PIN}: {error.strerror}; run `mount -t bpf bpf {os.path.dirname(PIN)}`") from None


def watches_tunnels() -> bool:
    return os.path.exists(PIN)


def kernel_sockets() -> list[diag.Entry]:
    """The UDP sockets that no process holds."""
    bound, held = diag.listeners((socket.IPPROTO_UDP,)), processes.socket_inodes()
    still_open = {entry.cookie for entry in diag.listeners((socket.IPPROTO_UDP,))}
    return [entry for entry in bound if entry.inode not in held and entry.cookie in still_open]


def _note_older_tunnels(loaded: KernelFilter) -> None:
    from ..keeper.machine import TunnelPorts

    known = TunnelPorts(loaded["tunnels"])
    for entry in kernel_sockets():
        known.add(entry)


class MachineTarget(Target):
    """Its listeners are all those of the namespace, since its bans hold for all."""

    type = "machine"
    is_locked = False
    covers_future_ports = True

    def __init__(self, attachment: Attachment, survey: Survey) -> None:
        self._attachment, self.cgroup = attachment, attachment.path
        self.listeners = [entry for entry in survey.listeners.values() if entry.is_unconnected]

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[MachineTarget]:
        here = (each for each in loaded.attachments if loaded.is_machine and each.namespace == survey.namespace)
        return [cls(each, survey) for each in here if cgroups.exists(each.path, each.id)]

    def describe(self) -> dict[str, Any]:
        return {"cgroup": None}

    def affects(self, connection: Connection) -> bool:
        return True

    def extend(self, running: RunningFilter, job: Job) -> tuple[KernelFilter, Starter | None]:
        """This also repairs whatever a killed command, or a hand, has left out."""
        loaded, old, new = running.loaded, metadata.read(running.loaded), metadata.of(*job)
        if lacking := [kind for kind in job.policy.kinds if kind not in loaded.label.kinds]:
            loaded = running.backend.attach_cgroup(loaded, self._attachment.open(), False, lacking)
        if not watches_tunnels() and os.access(os.path.dirname(PIN), os.W_OK):
            _note_older_tunnels(loaded)
        # Not always, because the sandbox in which sets are updated cannot pin.
        if lacking or new.rule_keys - old.rule_keys or not watches_tunnels():
            _watch_tunnels(running.backend, loaded)
        openings.publish_all(loaded)
        if not lacking and cgroup.keeper_does_enough(loaded, old, new):
            return loaded, None
        return loaded, cgroup.new_keeper(running.backend, loaded, new, self.cgroup)

    def detach(self, loaded: KernelFilter) -> None:
        from ..keeper import record

        loaded.require_known_format()
        record.retire(loaded)
        with suppress(FileNotFoundError):
            os.unlink(PIN)
        backends.for_cgroup().detach_cgroup(loaded, self._attachment.open())


def is_on() -> bool:
    """For whichever network namespace."""
    return bool(finding.machine())


def filters() -> list[RunningFilter]:
    """The machine's filter, if it is on. Half of one counts too."""
    backend, survey = backends.require_for_finding(), Survey()
    found = ((loaded, MachineTarget.find(loaded, survey)) for loaded in backend.every(NAME) if not loaded.owner)
    return [RunningFilter(backend, loaded, targets) for loaded, targets in found if targets]


class Machine(Site):
    def __init__(self, path: str, stays_on: bool = False) -> None:
        """`path` is the root cgroup. With `stays_on`, the filter is not taken off again when a later part fails."""
        super().__init__(Name(NAME, is_chosen=True))
        self.cgroup, self._stays_on = path, stays_on
        self.variants, self.number = ["cgroup"], 0

    def prepare(self, job: Job, image: TableImage) -> Backend:
        if os.geteuid() != 0 or not all(map(privileges.has, (privileges.SYS_ADMIN, privileges.NET_ADMIN))):
            raise Error("the machine's filter needs root with all its capabilities; run this with sudo")
        self._backend = backends.for_cgroup()
        return self._backend

    def find(self, job: Job) -> list[RunningFilter]:
        found = filters()
        if not found and is_on():
            raise Error("the machine's filter is on already, for another network namespace; run this there")
        self.needs_filter = not found
        return found

    def affects(self, connection: Connection) -> bool:
        return True

    def load(self, job: Job, backend: Backend) -> None:
        assert self.loaded
        _learn_namespace(backend, self.loaded)
        openings.publish_all(self.loaded)
        self.keeper = cgroup.new_keeper(backend, self.loaded, metadata.of(*job), self.cgroup)

    def attach(self, job: Job) -> None:
        if not self.loaded:
            return
        if served := cgroup.ports_with_clients(diag.listeners((socket.IPPROTO_UDP,))):
            peers.mark_older(self.loaded, served)
        self.loaded = self._backend.attach_cgroup(self.loaded, cgroups.open_folder(self.cgroup, True), guard=False)
        try:
            _note_older_tunnels(self.loaded)
            _watch_tunnels(self._backend, self.loaded)
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):  # The filter checks itself against each new socket.
                socket.socket(type=kind).close()
            if not knows_its_namespace(self.loaded):
                raise Error("this kernel's network namespaces cannot be told apart; protect each service instead")
        except BaseException:
            self.take_back()
            raise

    def take_back(self) -> None:
        if self.loaded and not self._stays_on:
            MachineTarget(self.loaded.attachments[0], Survey()).detach(self.loaded)

    def finish(self, job: Job) -> None:
        sockets.wait_for_packets_in_flight()
