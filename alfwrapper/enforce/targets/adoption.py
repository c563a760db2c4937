"""Sockets that were open before alfwrapper came: systemd's, or a running program's."""

from __future__ import annotations

import socket

from ...addresses import prefixes
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import variants_for
from ...errors import Error, say
from ...kernel import sockets
from ...rules import verdict
from ...rules.model import Policy
from ...rules.opening import opens_to_everyone
from ...systemd.checks import is_late_for_a_connection
from .. import files, metadata, running
from ..running import RunningFilter
from . import queues, socket_filter
from .base import Job
from .swapping import replace


def _belongs_to(each: RunningFilter, sock: socket.socket, on_any_port: bool) -> bool:
    """Whether an unlocked socket is to join a running filter, so that one `deny` covers them all."""
    if sockets.cookie(sock) in each.loaded.label.cookies:  # An earlier attach was interrupted.
        return True
    if sockets.endpoint(sock) in (entry.endpoint for entry in each.listeners):  # A new SO_REUSEPORT worker.
        return True
    # A keeper's token ports are fixed when it starts.
    return on_any_port and "keys" not in each.loaded.label.kinds and variants_for([sock])[0] in each.loaded.programs


def _replace_rules(job: Job, image: TableImage, each: RunningFilter) -> None:
    known = metadata.read(each.loaded)
    if (unit := known.origin.unit) != job.origin.unit:
        source = f"the rules of {unit}" if unit else "rules from a command line"
        raise Error(f"{each.name} is already filtered by {source}; keep the rules in one place")
    if opens_to_everyone(each, job.policy, image):
        fix = "keep an Allow= or a knock, or restart the socket"
        raise Error(f"these rules would replace those of {each.name}, and open it to everyone; {fix}")
    replace(each, job.policy, image)
    if known.summary != job.policy.summary:
        say(f"these rules replace the earlier ones of {each.name}")


def _recognise(job: Job, image: TableImage, listeners: list[socket.socket], mark: int) -> None:
    """A lock is permanent, so a locked socket must hold our filter, with these rules or room for them."""
    given = {sockets.cookie(sock): sock for sock in listeners}
    unknown = {cookie: sock for cookie, sock in given.items() if sockets.is_locked(sock)}
    for each in running.own():
        cookies = {entry.cookie for entry in each.listeners} & set(each.loaded.label.cookies)
        if cookies and cookies <= given.keys() and any(sockets.option_memory(given[cookie]) for cookie in cookies):
            with files.locked(each.loaded):
                each = each.again()
                _replace_rules(job, image, each)
                on_any_port = not job.unit and not each.loaded.attachments
                unlocked = (sock for sock in listeners if not sockets.is_locked(sock))
                socket_filter.join(each.loaded, [sock for sock in unlocked if _belongs_to(each, sock, on_any_port)])
            unknown = {cookie: sock for cookie, sock in unknown.items() if cookie not in cookies}
    for sock in unknown.values():
        where = sockets.endpoint(sock)
        if sockets.mark(sock) != mark or not sockets.is_filtered(sock):
            raise Error(f"{where} is locked with other rules; restart its socket unit to change them")
        if job.policy.uses(lambda rule: rule.keeper):
            raise Error(f"{where} has lost its keeper; restart its socket unit, or attach from its ExecStartPost=")


def adopt(job: Job, listeners: list[socket.socket], cgroup: str = "") -> list[KernelFilter]:
    """Sockets that are already open to the world. Returns the filters that it made. `cgroup` will get their guard."""
    made: list[KernelFilter] = []
    for sock in listeners:
        if not sockets.is_plain(sock):
            raise Error(f"port {sock.getsockname()[1]}: only plain TCP and UDP can be filtered; turn off MPTCP or SCTP")
        if not sockets.in_this_namespace(sock):
            where = sockets.endpoint(sock)
            raise Error(f"{where} is in another network namespace; filter it from there, or from ExecStartPost=")
    image = metadata.image(job.policy, job.origin, job.unit)
    mark = _mark(job.policy, image)
    was_locked = {sock: sockets.is_locked(sock) for sock in listeners}
    if any(was_locked.values()) or any(map(sockets.option_memory, listeners)):
        _recognise(job, image, listeners, mark)
    if fresh := [sock for sock in listeners if not sockets.is_locked(sock)]:
        # When one of a service's socket units is restarted, the others' filter still has the name.
        named = job._replace(name_is_chosen=job.name_is_chosen and fresh == listeners)
        made = socket_filter.attach(named, socket_filter.Sockets(fresh, image, cgroup=cgroup))
    for locked in (True, False):
        # The mark comes last, so a start that dies halfway leaves the queue to the next one.
        group = (sock for sock in listeners if was_locked[sock] == locked)
        if unclear := [sock for sock in group if not locked or sockets.mark(sock) != mark]:
            queues.clear(unclear, job.policy, image, again=locked)
            for sock in unclear:
                sockets.set_mark(sock, mark)
    return made


def _mark(policy: Policy, image: TableImage) -> int:
    """Tells the same rules again, for a process that may not look at programs."""
    mark = int.from_bytes(image.digest()[:4], "big")
    if policy.filter:
        from ...bpf.own_filter import digest

        mark ^= int(digest(policy), 16)
    return mark & 0x3FFFFFFF | 1 << 30


def admit(policy: Policy, connection: socket.socket) -> None:
    """A connected socket is past its handshake, so only its peer can be judged."""
    policy = policy.section(sockets.endpoint(connection).slot)
    policy.refuse(is_late_for_a_connection, "a connection is too late for this; attach from the ExecStartPost=")
    try:
        peer = prefixes.parse_address(connection.getpeername()[0])
    except OSError:
        raise Error(
            f"{sockets.endpoint(connection)} is neither listening nor connected; listen before you pass it"
        ) from None
    result = verdict.decide(verdict.RuleFacts.of(policy), verdict.configured(policy, peer))
    if not result.passes:
        raise Error(f"{peer} is turned away by {result.why}")
