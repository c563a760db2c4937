"""Puts rules on sockets by the best way that is open, or fails."""

from __future__ import annotations

import errno
import os
import socket
from typing import NamedTuple

from ..bpf.image import TableImage
from ..bpf.kernel_filter import KernelFilter
from ..bpf.loader import Backend, Loader, variants_for
from ..errors import Error, say, warn
from ..kernel import privileges, sockets
from ..kernel.sockets import Endpoint
from ..process import listening
from ..rules.model import KINDS, Policy
from ..rules.origin import Origin
from ..state import backends, metadata
from . import running


class Job(NamedTuple):
    policy: Policy
    origin: Origin
    name: str
    name_is_chosen: bool = False
    unit: str = ""


def own_filters() -> list[running.RunningFilter] | None:
    way = backends.to_find()
    return [each for each in running.every(way) if each.is_own] if way else None


def free_name(job: Job, port: int) -> str:
    taken = {each.name for each in own_filters() or ()}
    if job.name in taken and job.name_is_chosen:
        raise Error(f"--name {job.name}: a running filter has this name; pick another")
    names = (job.name, f"{job.name[:50]}-{port}", *(f"{job.name[:50]}-{port}-{n}" for n in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


def require(policy: Policy, keys: tuple[str, ...], why: str) -> None:
    for key in keys:
        if key in policy.quoted:
            raise Error(f"{policy.quoted[key]}: {why}")


def _choose_way(policy: Policy, held: list[socket.socket]) -> Backend | None:
    if not privileges.has(privileges.NET_ADMIN):
        require(policy, ("Knock",), "hearing other ports needs root; use signed or source-port knocks instead")
    if not privileges.can_load():
        require(policy, ("Filter", "Knock"), "this needs root or CAP_BPF; run it with sudo")
        if way := backends.broker():
            say("no CAP_BPF, so the broker loads the filter")
        else:
            needy = (*KINDS.values(), "DryRun")
            require(policy, needy, f"without privilege only address rules can be enforced; {backends.ENABLE_BROKER}")
        return way
    if not policy.filter:
        return Loader(os.geteuid())
    from ..bpf.own_filter import OwnFilter

    return Loader(os.geteuid(), own=OwnFilter(policy, variants_for(held)))


def _attach_without_privilege(policy: Policy, image: TableImage, held: list[socket.socket]) -> None:
    from . import unprivileged

    try:
        used = {unprivileged.attach(sock, image.ranges, policy.closed) for sock in held}
    except unprivileged.TooMany:
        mend = f"use fewer and shorter ones, or listen on IPv4 alone, or {backends.ENABLE_BROKER}"
        raise Error(f"these prefixes are too many to enforce without privilege; {mend}") from None
    except OSError as error:
        raise Error(
            f"this kernel filters nothing without privilege ({error.strerror}); {backends.ENABLE_BROKER}"
        ) from None
    for sock in held:
        sockets.lock(sock)
    say(f"no CAP_BPF and no broker, so the rules hold through {' and '.join(sorted(used))}, without status or reload")


def _attach(loaded: KernelFilter, held: list[socket.socket]) -> None:
    for sock in held:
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


def put_on(job: Job, image: TableImage, held: list[socket.socket], unbound: list[Endpoint]) -> None:
    """`unbound` has the address of each socket, when they are ours to bind."""
    policy, served = job.policy, unbound or list(map(sockets.endpoint, held))
    way = _choose_way(policy, held)
    keeping = None
    if way is None:
        _attach_without_privilege(policy, image, held)
    else:
        loaded = way.create(free_name(job, served[0].port), policy.kinds, held, image.pages)
        image.write(loaded["table"])
        if "keeper" in loaded:
            from ..keeper.starter import KeeperStarter, prime

            prime(loaded)
            if not unbound:  # A lock cannot be taken back, so fail before it.
                keeping = KeeperStarter(way, loaded, served)
        _attach(loaded, held)
    for sock, where in zip(held, unbound):
        listening.open_up(sock, where)
    if way and "keeper" in loaded:
        (keeping or KeeperStarter(way, loaded, served)).start()
    for name in (
        sorted(set(policy.interfaces) - {name for _, name in socket.if_nameindex()}) if policy.interfaces else ()
    ):
        warn(f"there is no interface {name} yet; it will count when it appears")


def listen(job: Job, addresses: list[Endpoint]) -> list[socket.socket]:
    """New sockets, filtered and locked before they are bound."""
    held = [listening.create(where, addresses) for where in addresses]
    put_on(job, metadata.image(job.policy, job.origin, job.unit), held, addresses)
    return held
