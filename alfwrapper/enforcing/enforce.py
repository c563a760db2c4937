"""Puts rules on sockets by the best way that is open, or fails."""

from __future__ import annotations

import errno
import os
import socket
from typing import NamedTuple

from ..errors import Error, say, warn
from ..kernel import privileges, sockets
from ..kernel.sockets import Endpoint
from ..loading.loaded import Loaded
from ..loading.loader import Loader, Way, variants_for
from ..loading.table import Image
from ..policy.model import KINDS, Policy
from ..policy.origin import Origin
from ..state import notes, running, ways
from . import listening


class Job(NamedTuple):
    policy: Policy
    origin: Origin
    name: str
    name_is_chosen: bool = False
    unit: str = ""


def _own_filters() -> list[running.Running] | None:
    way = ways.to_find()
    return [each for each in running.every(way) if each.is_own] if way else None


def free_name(job: Job, port: int) -> str:
    taken = {each.name for each in _own_filters() or ()}
    if job.name in taken and job.name_is_chosen:
        raise Error(f"--name {job.name}: a running filter has this name; pick another")
    names = (job.name, f"{job.name[:50]}-{port}", *(f"{job.name[:50]}-{port}-{n}" for n in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


def _require(policy: Policy, keys: tuple[str, ...], why: str) -> None:
    for key in keys:
        if key in policy.quoted:
            raise Error(f"{policy.quoted[key]}: {why}")


def _choose_way(policy: Policy, held: list[socket.socket]) -> Way | None:
    if not privileges.has(privileges.NET_ADMIN):
        _require(policy, ("Knock",), "hearing other ports needs root; use signed or source-port knocks instead")
    if not privileges.can_load():
        _require(policy, ("Filter", "Knock"), "this needs root or CAP_BPF; run it with sudo")
        if way := ways.broker():
            say("no CAP_BPF, so the broker loads the filter")
        else:
            needy = (*KINDS.values(), "DryRun")
            _require(policy, needy, f"without privilege only address rules can be enforced; {ways.ENABLE_BROKER}")
        return way
    if not policy.filter:
        return Loader(os.geteuid())
    from ..loading.own_filter import OwnFilter

    return Loader(os.geteuid(), own=OwnFilter(policy, variants_for(held)))


def _attach_without_privilege(policy: Policy, image: Image, held: list[socket.socket]) -> None:
    from ..loading import classic

    try:
        used = {classic.attach(sock, image.ranges, policy.closed) for sock in held}
    except classic.TooMany:
        mend = f"use fewer and shorter ones, or listen on IPv4 alone, or {ways.ENABLE_BROKER}"
        raise Error(f"these prefixes are too many to enforce without privilege; {mend}") from None
    except OSError as error:
        raise Error(f"this kernel filters nothing without privilege ({error.strerror}); {ways.ENABLE_BROKER}") from None
    for sock in held:
        sockets.lock(sock)
    say(f"no CAP_BPF and no broker, so the rules hold through {' and '.join(sorted(used))}, without status or reload")


def _attach(loaded: Loaded, held: list[socket.socket]) -> None:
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


def _filter(job: Job, image: Image, held: list[socket.socket], unbound: list[Endpoint]) -> None:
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
            from .keeping import Keeping, prime

            prime(loaded)
            if not unbound:  # A lock cannot be taken back, so fail before it.
                keeping = Keeping(way, loaded, served)
        _attach(loaded, held)
    for sock, where in zip(held, unbound):
        listening.open_up(sock, where)
    if way and "keeper" in loaded:
        (keeping or Keeping(way, loaded, served)).start()
    for name in (
        sorted(set(policy.interfaces) - {name for _, name in socket.if_nameindex()}) if policy.interfaces else ()
    ):
        warn(f"there is no interface {name} yet; it will count when it appears")


def listen(job: Job, addresses: list[Endpoint]) -> list[socket.socket]:
    """New sockets, filtered and locked before they are bound."""
    held = [listening.create(where, addresses) for where in addresses]
    _filter(job, notes.image(job.policy, job.origin, job.unit), held, addresses)
    return held


def _recognise(job: Job, image: Image, locked: list[socket.socket], mark: int) -> None:
    """A lock is for good, so a locked socket must hold our filter, with these rules or room for them."""
    from ..state import files
    from .replace import replace

    unknown = {sockets.cookie(sock): sock for sock in locked}
    for each in _own_filters() or ():
        cookies = {entry.cookie for entry in each.sockets}
        if cookies <= unknown.keys() and cookies:
            with files.locked(each.loaded):
                each = each.again()
                if (unit := notes.read(each.loaded).origin.unit) != job.origin.unit:
                    source = f"the rules of {unit}" if unit else "rules from a command line"
                    raise Error(f"{each.name} is already filtered by {source}; keep the rules in one place")
                replace(each, job.policy, image)
            unknown = {cookie: sock for cookie, sock in unknown.items() if cookie not in cookies}
    for sock in unknown.values():
        where = sockets.endpoint(sock)
        if sockets.mark(sock) != mark or not sockets.is_filtered(sock):
            raise Error(f"{where} is locked with other rules; restart its socket unit to change them")
        if job.policy.interfaces or job.policy.sequence or job.policy.keys:
            raise Error(f"{where} has lost its keeper; restart its socket unit, or attach from its ExecStartPost=")


def adopt(job: Job, held: list[socket.socket]) -> None:
    """Sockets that are already open to the world."""
    from . import queues

    for sock in held:
        if not sockets.is_plain(sock):
            raise Error(f"port {sock.getsockname()[1]}: only plain TCP and UDP can be filtered; turn off MPTCP or SCTP")
        if not sockets.in_this_namespace(sock):
            where = sockets.endpoint(sock)
            raise Error(f"{where} is in another network namespace; filter it from there, or from ExecStartPost=")
    image = notes.image(job.policy, job.origin, job.unit)
    mark = _mark(job.policy, image)
    for locked, group in [
        (state, [sock for sock in held if sockets.is_locked(sock) == state]) for state in (True, False)
    ]:
        if group and locked:
            _recognise(job, image, group, mark)
        elif group:
            # When one of a service's socket units is restarted, the others' filter still has the name.
            _filter(job._replace(name_is_chosen=job.name_is_chosen and group == held), image, group, [])
        # The mark comes last, so a start that dies halfway leaves the queue to the next one.
        if unclear := [sock for sock in group if not locked or sockets.mark(sock) != mark]:
            if not job.policy.dry_run:
                queues.clear(unclear, queues.Admission(job.policy, image.ranges), again=locked)
            for sock in unclear:
                sockets.set_mark(sock, mark)


def _mark(policy: Policy, image: Image) -> int:
    """Tells the same rules again, for a process that may not look at programs."""
    mark = int.from_bytes(image.digest()[:4], "big")
    if policy.filter:
        from ..loading.own_filter import digest

        mark ^= int(digest(policy), 16)
    return mark & 0x3FFFFFFF | 1 << 30


def admit(policy: Policy, connection: socket.socket) -> None:
    """A connected socket is past its handshake, so only its peer can be judged."""
    from ..policy import prefixes, verdict

    _require(policy, (*KINDS.values(), "Filter"), "a connection is too late for this; attach from the ExecStartPost=")
    try:
        peer = prefixes.parse_address(connection.getpeername()[0])
    except OSError:
        raise Error(
            f"{sockets.endpoint(connection)} is neither listening nor connected; listen before you pass it"
        ) from None
    result = verdict.decide(verdict.Outline.of(policy), verdict.configured(policy, peer))
    if not result.passes:
        raise Error(f"{peer} is turned away by {result.why}")
