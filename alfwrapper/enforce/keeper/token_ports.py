"""The UDP sockets that hear signed knocks for TCP listeners, which may come and go."""

from __future__ import annotations

import socket
import time
from contextlib import suppress

from ...addresses.ports import Ports
from ...kernel import diag, listening, sockets
from ...kernel.sockets import Endpoint

_IP_FREEBIND = 15  # It holds for IPv6 too.
_SETTLING = 3  # Seconds.


def open_socket(where: Endpoint, together: list[Endpoint], program: int) -> socket.socket:
    """The address need not be up, because that of a listener with FreeBind= may not be either."""
    sock = listening.create(where, together)
    try:
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        sock.setsockopt(socket.SOL_SOCKET, sockets.SO_ATTACH_BPF, program)
        sockets.lock(sock)
        listening.bind_address(sock, where)
    except OSError:
        sock.close()
        raise
    return sock


class TokenPorts:
    def __init__(self, program: int, ports: Ports, opened: list[socket.socket]) -> None:
        self._program, self._ports = program, ports
        self._sockets = {sockets.endpoint(sock): sock for sock in opened}
        self._due: dict[Endpoint, float] | None = None
        self._own_udp: set[int] = set()

    def follow(self, listeners: list[diag.Entry]) -> None:
        """`listeners` are the service's. This must never take a UDP port that the service wants itself.

        So a port that the service has ever used for UDP is left alone, and one whose TCP listener is new is
        taken only after a while, since a daemon that is starting binds its sockets one by one.
        """
        ours = set(map(sockets.cookie, self._sockets.values()))
        self._own_udp |= {entry.port for entry in listeners if not entry.endpoint.tcp and entry.cookie not in ours}
        tcp = (entry.endpoint for entry in listeners if entry.endpoint.tcp and self._ports.covers(entry.slot))
        wanted = {where._replace(tcp=False) for where in tcp if where.port not in self._own_udp}
        for where in self._sockets.keys() - wanted:
            self._sockets.pop(where).close()
        now = time.monotonic()
        self._due = {where: now if self._due is None else self._due.get(where, now + _SETTLING) for where in wanted}
        for where in wanted - self._sockets.keys():
            if self._due[where] <= now:
                with suppress(OSError):  # Another program may have the port. A token in a SYN is heard all the same.
                    self._sockets[where] = open_socket(where, list(wanted), self._program)
