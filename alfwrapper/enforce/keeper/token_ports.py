"""The UDP sockets that hear signed knocks for TCP listeners, which may come and go."""

from __future__ import annotations

import socket
import time
from contextlib import suppress

from ...addresses.ports import Ports
from ...bpf import layouts
from ...kernel import diag, listening, sockets
from ...kernel.bpf import Map, Ring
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
    """This must never cost the service a UDP port. filters/stock/token_ports.h lets it bind one that is held here."""

    def __init__(self, fds: dict[str, int], ports: Ports) -> None:
        self._program, self._ports = fds["tokens"], ports
        # A filter of 0.2.0 has neither map.
        self._held = Map(fds["held"]).memory() if "held" in fds else None
        self.claims = Ring(Map(fds["wanted"])) if "wanted" in fds else None
        self._hearing = Map(fds["hearing"]) if "hearing" in fds else None
        self._sockets: dict[Endpoint, socket.socket] = {}
        self._due: dict[Endpoint, float] | None = None
        self._own_udp: set[int] = set()
        for sock in (socket.socket(fileno=fd) for role, fd in fds.items() if role.startswith("socket ")):
            self._hold(sockets.endpoint(sock), sock)

    def _hold(self, where: Endpoint, sock: socket.socket) -> None:
        """SO_REUSEADDR comes after the bind, which would otherwise take the port from another program."""
        self._sockets[where] = sock
        if self._hearing:
            self._hearing.put(sock.fileno().to_bytes(4, "little"), bytes(8))
        if self._held:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._held[where.port] = 1

    def _keep_only(self, wanted: set[Endpoint]) -> None:
        for where in self._sockets.keys() - wanted:
            self._sockets.pop(where).close()
            if self._held:
                self._held[where.port] = any(each.port == where.port for each in self._sockets)

    def _cookies(self) -> set[int]:
        return set(map(sockets.cookie, self._sockets.values()))

    def give_way(self) -> None:
        """Let go, for good, of each port that the service has just bound."""
        if claims := list(map(layouts.Claim.from_buffer_copy, self.claims.read() if self.claims else ())):
            self._own_udp |= {claim.port for claim in claims if claim.cookie not in self._cookies()}
            self._keep_only({where for where in self._sockets if where.port not in self._own_udp})

    def follow(self, listeners: list[diag.Entry]) -> None:
        """`listeners` are the service's. A port that it has ever used for UDP is left alone. One whose TCP listener
        is new is taken only after a while, since a daemon that is starting binds its sockets one by one."""
        ours = self._cookies()
        self._own_udp |= {entry.port for entry in listeners if not entry.endpoint.tcp and entry.cookie not in ours}
        tcp = (entry.endpoint for entry in listeners if entry.endpoint.tcp and self._ports.covers(entry.slot))
        wanted = {where._replace(tcp=False) for where in tcp if where.port not in self._own_udp}
        self._keep_only(wanted)
        now = time.monotonic()
        self._due = {where: now if self._due is None else self._due.get(where, now + _SETTLING) for where in wanted}
        for where in wanted - self._sockets.keys():
            if self._due[where] <= now:
                with suppress(OSError):  # Another program may have the port. A token in a SYN is heard all the same.
                    self._hold(where, open_socket(where, list(wanted), self._program))
