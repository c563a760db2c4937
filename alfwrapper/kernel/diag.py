"""The sockets of this network namespace, through sock_diag. Listing them needs no privilege."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

from . import netlink
from .sockets import Endpoint

_BY_FAMILY, _DESTROY = 20, 21
_ESTABLISHED, _TIME_WAIT, _CLOSE, _CLOSE_WAIT, _LISTEN = 1, 6, 7, 8, 10
_CGROUP_ID = 21
_REQUEST = struct.Struct("=BBxxI48s")


class Entry(NamedTuple):
    family: int
    protocol: int
    identity: bytes  # struct inet_diag_sockid
    inode: int
    state: int
    attributes: bytes = b""

    @property
    def is_queued(self) -> bool:
        """No file stands for it, and nobody has closed this end: so it waits to be accepted."""
        return not self.inode and self.state in (_ESTABLISHED, _CLOSE_WAIT)

    @property
    def port(self) -> int:
        return int.from_bytes(self.identity[:2], "big")

    @property
    def slot(self) -> int:
        """Its port and protocol, as parsing.ports numbers them."""
        return self.port if self.protocol == socket.IPPROTO_TCP else 65536 + self.port

    @property
    def cgroup(self) -> int:
        """The id of the cgroup that it was created in."""
        return int.from_bytes(netlink.attributes(self.attributes).get(_CGROUP_ID, b""), "little")

    @property
    def is_unconnected(self) -> bool:
        return self.state in (_LISTEN, _CLOSE)

    @property
    def local(self) -> bytes:
        return self.identity[4 : 8 if self.family == socket.AF_INET else 20]

    @property
    def peer(self) -> bytes:
        return self.identity[20 : 24 if self.family == socket.AF_INET else 36]

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.protocol == socket.IPPROTO_TCP, socket.inet_ntop(self.family, self.local), self.port)

    @property
    def cookie(self) -> int:
        return int.from_bytes(self.identity[40:], "little")


def _dump(family: int, protocol: int, states: int, port: int = 0) -> list[Entry]:
    body = _REQUEST.pack(family, protocol, states, port.to_bytes(2, "big"))
    replies = netlink.request(netlink.SOCK_DIAG, _BY_FAMILY, body, dump=True)
    return [
        Entry(family, protocol, reply[4:52], int.from_bytes(reply[68:72], "little"), reply[1], reply[72:])
        for reply in replies
    ]


def listeners(protocols: tuple[int, ...] = (socket.IPPROTO_TCP, socket.IPPROTO_UDP)) -> list[Entry]:
    """Listening TCP sockets and bound UDP ones."""
    found = []
    for protocol in protocols:
        states = 1 << _LISTEN if protocol == socket.IPPROTO_TCP else 1 << _CLOSE | 1 << _ESTABLISHED
        for family in (socket.AF_INET, socket.AF_INET6)[: 1 + socket.has_ipv6]:
            found += _dump(family, protocol, states)
    return found


def connections(family: int, local: bytes, port: int) -> list[Entry]:
    """The TCP connections to a listener's address, accepted or not."""
    found = _dump(family, socket.IPPROTO_TCP, 0xFFF & ~(1 << _LISTEN | 1 << _TIME_WAIT | 1 << _CLOSE), port)
    return [entry for entry in found if entry.port == port and (not any(local) or entry.local == local)]


def destroy(entry: Entry) -> None:
    netlink.request(netlink.SOCK_DIAG, _DESTROY, _REQUEST.pack(entry.family, entry.protocol, 0, entry.identity))
