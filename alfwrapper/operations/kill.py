"""Ends the connections of sources that have just been denied."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator, Sequence

from ..errors import Error
from ..kernel import diag, links, privileges, sockets
from ..parsing.prefixes import Prefix, from_packed
from ..state.judge import Judge
from ..state.live import Networks
from ..targets.running import RunningFilter


def require_possible() -> None:
    if not privileges.capabilities()[0] & privileges.NET_ADMIN:
        raise Error("--kill needs root; leave it out to stop new connections only")


def _is_dropped(judge: Judge, peer: Prefix, slot: int) -> bool:
    """A connection does not record its interface, so the route back to the peer stands in for it."""
    trusted = judge.metadata.section(slot).facts.trusted_interfaces
    return not judge(peer, slot).passes and not (trusted and links.towards(peer.packed) in trusted)


def _doomed(target: RunningFilter, denied: Networks) -> Iterator[diag.Entry]:
    """The subflows of an MPTCP connection are listed as TCP connections."""
    judge = Judge(target.loaded)
    listeners = {
        (each.family, each.local, each.port) for each in target.listeners if each.protocol == socket.IPPROTO_TCP
    }
    for listener in listeners:
        for connection in diag.connections(*listener):
            peer = from_packed(connection.peer)
            if denied.around(peer) and _is_dropped(judge, peer, connection.slot):
                yield connection


def end_connections(filters: Sequence[RunningFilter], denied: list[Prefix]) -> int:
    """Spares trusted sources, those that a longer live allow still admits, and everyone in a dry run."""
    sockets.wait_for_packets_in_flight()
    networks, ended = Networks(denied), 0
    for connection in (each for target in filters for each in _doomed(target, networks)):
        try:
            diag.destroy(connection)
            ended += 1
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                cause = f"{from_packed(connection.peer)} is denied, but still connected: {error.strerror}"
                raise Error(f"{cause}; --kill needs a kernel with CONFIG_INET_DIAG_DESTROY") from None
    return ended
