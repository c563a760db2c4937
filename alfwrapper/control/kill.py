"""Ends the connections of sources that have just been denied."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from ..addresses.prefixes import Prefix, from_packed
from ..enforce import running
from ..enforce.judge import Judge
from ..enforce.live import Networks
from ..enforce.targets.base import RunningFilter, Survey
from ..enforce.targets.cgroup import listeners_in
from ..enforce.targets.container import source_of
from ..errors import Error
from ..kernel import cgroups, diag, links, privileges, processes, sockets

_IPPROTO_MPTCP = 262


def require_possible() -> None:
    if not privileges.capabilities()[0] & privileges.NET_ADMIN:
        raise Error("--kill needs root; leave it out to stop new connections only")


def _is_dropped(judge: Judge, peer: Prefix, slot: int) -> bool:
    """A connection does not record its interface, so the route back to the peer stands in for it."""
    trusted = judge.metadata.section(slot).facts.trusted_interfaces
    if trusted and links.spelled_as_in(links.towards(peer.packed) or "", trusted) in trusted:
        return False
    return not judge(peer, slot).passes


def _doomed(target: RunningFilter, listeners: list[diag.Entry], denied: Networks) -> list[diag.Entry]:
    """The subflows of an MPTCP connection are listed as TCP connections with one inode, and all of them go."""
    judge = Judge(target.loaded)
    tcp = {(each.family, each.local, each.port) for each in listeners if each.protocol == socket.IPPROTO_TCP}
    connections = {each.cookie: each for listener in tcp for each in diag.connections(*listener)}
    peers = {cookie: from_packed(each.peer) for cookie, each in connections.items()}
    cookies = {
        cookie
        for cookie, peer in peers.items()
        if denied.around(peer) and _is_dropped(judge, peer, connections[cookie].slot)
    }
    inodes = {connections[cookie].inode for cookie in cookies} - {0}
    return [each for cookie, each in connections.items() if cookie in cookies or each.inode in inodes]


def _shut_down_mptcp(path: str, inodes: set[int]) -> None:
    """An MPTCP socket outlives its subflows and waits for new ones, and sock_diag cannot destroy it.

    Without the right to take a program's sockets, the kernel's own timeout closes it.
    """
    for pid in cgroups.processes(path) if inodes else ():
        try:
            descriptors = sockets.open_in(pid)
        except OSError:
            continue
        for inode in inodes & descriptors.keys():
            with suppress(OSError), sockets.take(pid, descriptors[inode]) as sock:
                is_mptcp = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == _IPPROTO_MPTCP
                if is_mptcp and os.fstat(sock.fileno()).st_ino == inode:  # The number may have been used again.
                    sock.shutdown(socket.SHUT_RDWR)


def _destroy(connection: diag.Entry) -> None:
    try:
        diag.destroy(connection)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            cause = f"{from_packed(connection.peer)} is denied, but still connected: {error.strerror}"
            raise Error(f"{cause}; --kill needs a kernel with CONFIG_INET_DIAG_DESTROY") from None


def _end(target: RunningFilter, listeners: list[diag.Entry], denied: Networks) -> int:
    doomed = _doomed(target, listeners, denied)
    inodes = {connection.inode for connection in doomed} - {0}
    for attachment in target.loaded.attachments:  # Only a filter on a cgroup can cover MPTCP.
        _shut_down_mptcp(attachment.path, inodes)
    for connection in doomed:
        _destroy(connection)
    return len(inodes) + sum(not connection.inode for connection in doomed)


def _containers(target: RunningFilter) -> list[str]:
    """The cgroups of those that a filter's bans hold for."""
    found = running.own() if target.loaded.is_machine else [target]
    return [each.cgroup for each in found if each.cgroup and source_of(each.loaded)]


def end_connections(filters: Sequence[RunningFilter], denied: list[Prefix]) -> int:
    """Spares trusted sources, those that a longer live allow still admits, and everyone in a dry run."""
    sockets.wait_for_packets_in_flight()
    networks, ended = Networks(denied), 0
    for target in filters:
        ended += _end(target, target.listeners, networks)
        for path in _containers(target):
            with processes.network_of(next(iter(cgroups.processes(path)), 0)):
                ended += _end(target, listeners_in(path, Survey()), networks)
    return ended
