"""Ends the connections of sources that have just been denied."""

from __future__ import annotations

import errno
import socket

from ..errors import Error
from ..kernel import diag, privileges, sockets
from ..parsing.prefixes import Prefix, from_packed
from ..state.judge import Judge
from ..targets.running import RunningFilter


def require_possible() -> None:
    if not privileges.capabilities()[0] & privileges.NET_ADMIN:
        raise Error("--kill needs root; leave it out to stop new connections only")


def end_connections(target: RunningFilter, denied: list[Prefix]) -> int:
    """Spares a source that a longer live allow still lets in, and everyone in a dry run."""
    sockets.wait_for_packets_in_flight()
    judge, ended = Judge(target.loaded), 0
    for listener in (entry for entry in target.listeners if entry.protocol == socket.IPPROTO_TCP):
        for connection in diag.connections(listener.family, listener.local, listener.port):
            peer = from_packed(connection.peer)
            if any(prefix.covers(peer) for prefix in denied) and not judge(peer, listener.slot).passes:
                try:
                    diag.destroy(connection)
                    ended += 1
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        fix = "--kill needs a kernel with CONFIG_INET_DIAG_DESTROY"
                        raise Error(f"{peer} is denied, but still connected: {error.strerror}; {fix}") from None
    return ended
