"""The filter on a program's own sockets, attached with SO_ATTACH_BPF and locked."""

from __future__ import annotations

import errno
import socket
from collections.abc import Sequence
from functools import partial
from typing import Callable, NamedTuple

from ...bpf import backends, membership
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import variants_for
from ...errors import Error
from ...kernel import diag, listening, privileges, sockets
from ...kernel.sockets import Endpoint
from ...rules.model import Place, Privilege
from . import creation
from .base import Job, Survey, Target


class Sockets(NamedTuple):
    sockets: list[socket.socket]
    image: TableImage
    addresses: Sequence[Endpoint] = ()  # Where to bind each one, if they are not bound yet.
    cgroup: str = ""  # The one that will get a guard.
    before_opening: Callable[[list[KernelFilter]], None] = lambda _: None  # It is given the eBPF filter, if any.


def attach_and_lock(loaded: KernelFilter, sock: socket.socket) -> None:
    program = loaded.programs["tcp" if sockets.is_tcp(sock) else "udp"]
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


def join(loaded: KernelFilter, newcomers: list[socket.socket]) -> None:
    """Put a running filter on more sockets, which then share its live entries and grants. The caller holds the lock."""
    unlisted = [sock for sock in newcomers if sockets.cookie(sock) not in loaded.label.cookies]
    if unlisted:
        if "sockets" not in loaded and privileges.can_load():
            loaded.make_joinable()
        if "sockets" not in loaded:
            raise Error(f"{loaded.label.name} is too old to take more sockets; restart the program, and attach again")
        for cookie in membership.read(loaded["sockets"]).keys() - Survey().listeners.keys():
            membership.remove(loaded["sockets"], cookie)
    for sock in unlisted:  # First, so that a socket is never locked with a filter that does not list it.
        membership.add(loaded["sockets"], sockets.cookie(sock), sockets.endpoint(sock).slot)
    for sock in newcomers:
        attach_and_lock(loaded, sock)


class SocketTarget(Target):
    type = "socket"
    place = Place.SOCKET

    def __init__(self, listeners: list[diag.Entry]) -> None:
        self.listeners = listeners

    @classmethod
    def attach(cls, job: Job, where: Sockets) -> KernelFilter:
        served = list(where.addresses or map(sockets.endpoint, where.sockets))
        variants = variants_for(where.sockets)
        backend = backends.for_loading(job.policy, backends.privilege(), variants)
        with creation.new_filter(backend, job, where.image, variants, served[0].port, where.sockets) as loaded:
            if not where.addresses and privileges.can_load():  # The broker does this by itself.
                loaded.make_joinable()
            prepare = partial(
                creation.prepare_keeper, backend, loaded, served, job.origin.unit, where.cgroup, on=where.sockets
            )
            # A lock cannot be taken back, so on sockets that are open already, whatever can fail comes before it.
            keeper = None if where.addresses else prepare()
            for sock in where.sockets:
                attach_and_lock(loaded, sock)
            with listening.opening(where.sockets, where.addresses):
                if keeper := keeper or prepare():
                    keeper.start()
                where.before_opening([loaded])
        return loaded

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[Target]:
        listeners = [survey.listeners[cookie] for cookie in loaded.label.cookies if cookie in survey.listeners]
        return [cls(listeners)] if listeners else []


def attach(job: Job, where: Sockets) -> list[KernelFilter]:
    """With eBPF if this process can have it, and otherwise with what needs no privilege. Returns the eBPF filter."""
    if not (where.cgroup or job.origin.unit.endswith(".service")):
        why = "a socket's filter cannot see where its program connects; put this rule in the service"
        job.policy.refuse(lambda rule: not rule.places & Place.SOCKET, why)
    if backends.privilege() > Privilege.NONE:
        return [SocketTarget.attach(job, where)]
    from .unprivileged import UnprivilegedTarget

    UnprivilegedTarget.attach(job, where)
    return []
