"""The filter on a program's own sockets, attached with SO_ATTACH_BPF and locked."""

from __future__ import annotations

import errno
import socket
from collections.abc import Sequence

from ...bpf import backends
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import Backend, variants_for
from ...errors import Error
from ...kernel import diag, listening, privileges, sockets
from ...kernel.sockets import Endpoint
from ...rules.model import Place, Privilege
from .. import keeper, metadata
from .base import Connection, Job, Name, Site, Survey, Target


def attach_and_lock(loaded: KernelFilter, sock: socket.socket, variant: str = "") -> None:
    program = loaded.programs[variant or variants_for([sock])[0]]
    try:
        sock.setsockopt(socket.SOL_SOCKET, sockets.SO_ATTACH_BPF, program.fd)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise Error(
            f"the filter's {program.size // 8} instructions are too many to attach; use loops instead of "
            f"unrolling, or run `sysctl -w net.core.optmem_max={2 * program.size + 20480}`"
        ) from None
    sockets.lock(sock)


def require_attachable(loaded: KernelFilter) -> None:
    """Only attaching shows whether a filter is too large."""
    for variant, kind in (("tcp", socket.SOCK_STREAM), ("udp", socket.SOCK_DGRAM)):
        if variant in loaded.programs:
            with socket.socket(type=kind) as unbound:
                attach_and_lock(loaded, unbound)


class SocketTarget(Target):
    type = "socket"

    def __init__(self, listeners: list[diag.Entry]) -> None:
        self.listeners = listeners

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[SocketTarget]:
        listeners = [survey.listeners[cookie] for cookie in loaded.label.cookies if cookie in survey.listeners]
        return [cls(listeners)] if listeners else []


class Sockets(Site):
    """Sockets that nobody can reach yet. With `addresses` they are opened at the end, and else by their owner."""

    is_final = True

    def __init__(
        self,
        given: list[socket.socket],
        name: Name,
        addresses: Sequence[Endpoint] = (),
        cgroup: str = "",
        unit: str = "",
    ) -> None:
        """`cgroup` is the one that will get a guard."""
        super().__init__(name, unit)
        self._addresses, self.cgroup, self.listens_later = addresses, cgroup, not addresses
        self._choose(given)

    def _choose(self, chosen: list[socket.socket]) -> None:
        self.sockets, self.variants, self.needs_filter = chosen, variants_for(chosen), bool(chosen)
        self._served = list(self._addresses or map(sockets.endpoint, chosen))
        self.number = (self._served[0].port or sockets.cookie(chosen[0])) if chosen else 0

    def prepare(self, job: Job, image: TableImage) -> Backend | None:
        if not (self.cgroup or job.origin.unit.endswith(".service")):
            why = "a socket's filter cannot see where its program connects; put this rule in the service"
            job.policy.refuse(lambda rule: not rule.places & Place.SOCKET, why)
        if not self.needs_filter:
            return None
        backends.require(job.policy, available := backends.privilege())
        backend = backends.for_loading(job.policy, available, self.variants) if available > Privilege.NONE else None
        listening.reserve(self.sockets, self._addresses)
        return backend

    def affects(self, connection: Connection) -> bool:
        return any(where.slot == connection.port for where in self._served)

    def load(self, job: Job, backend: Backend) -> None:
        assert self.loaded
        if not self._addresses and privileges.can_load():  # The broker does this by itself.
            self.loaded.make_joinable()
        known = metadata.of(*job)
        if "keys" in job.policy.kinds and any(where.tcp and not where.port for where in self._served):
            from ..keeper.starter import prime

            prime(self.loaded)  # Tokens arrive on the UDP port of the same number, which is not known yet.
        else:
            self.keeper = keeper.prepare(backend, self.loaded, known, self._served, self.sockets, self.cgroup)

    def attach(self, job: Job) -> None:
        if self.loaded:
            for sock in self.sockets:
                attach_and_lock(self.loaded, sock)
        elif self.needs_filter:
            from . import unprivileged

            unprivileged.attach(job.policy, self.sockets)

    def finish(self, job: Job) -> None:
        listening.open_all(self.sockets, self._addresses)
