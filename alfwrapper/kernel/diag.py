"""The sockets of this network namespace, through sock_diag. Listing them needs no privilege."""

from __future__ import annotations

import socket
import struct
from collections.abc import Collection
from typing import NamedTuple

from . import netlink
from .sockets import Endpoint, with_scope

_BY_FAMILY, _DESTROY = 20, 21
_ESTABLISHED, _TIME_WAIT, _CLOSE, _CLOSE_WAIT, _LISTEN = 1, 6, 7, 8, 10
_MEMORY_INFO, _CGROUP_ID = 7, 21
_BYTECODE, _JUMP, _IN_CGROUP = 1, 1, 13
_OPERATION = struct.Struct("=BBH")  # A code, and how far to jump if it holds and if it does not.
_MAX_CGROUPS = 4000  # A netlink attribute holds 64 KiB.
_REQUEST, _REPLY = struct.Struct("=BBBxI48s"), struct.Struct("=xB2x48s12xII")


class Entry(NamedTuple):
    family: int
    protocol: int
    identity: bytes  # struct inet_diag_sockid
    inode: int
    state: int
    attributes: bytes = b""
    uid: int = 0

    @property
    def is_queued(self) -> bool:
        """No file stands for it, and nobody has closed this end: so it waits to be accepted."""
        return not self.inode and self.state in (_ESTABLISHED, _CLOSE_WAIT)

    @property
    def port(self) -> int:
        return int.from_bytes(self.identity[:2], "big")

    @property
    def slot(self) -> int:
        """Its port and protocol, as addresses.ports numbers them."""
        return self.port if self.protocol == socket.IPPROTO_TCP else 65536 + self.port

    @property
    def cgroup(self) -> int:
        """The id of the cgroup that it was created in."""
        return int.from_bytes(netlink.attributes(self.attributes).get(_CGROUP_ID, b""), "little")

    @property
    def option_memory(self) -> int:
        """A filter is charged to it, so a socket that uses none has no filter."""
        return int.from_bytes(netlink.attributes(self.attributes).get(_MEMORY_INFO, b"")[24:28], "little")

    @property
    def is_unconnected(self) -> bool:
        return self.state in (_LISTEN, _CLOSE)

    @property
    def is_exposed(self) -> bool:
        """False if it is bound to a loopback address, or to that interface."""
        address = self.local.removeprefix(bytes(10) + b"\xff\xff")
        is_loopback = address[0] == 127 if len(address) == 4 else address == bytes(15) + b"\1"
        return not is_loopback and self.device != 1

    @property
    def local(self) -> bytes:
        return self.identity[4 : 8 if self.family == socket.AF_INET else 20]

    @property
    def peer(self) -> bytes:
        return self.identity[20 : 24 if self.family == socket.AF_INET else 36]

    @property
    def device(self) -> int:
        """The index of the interface that it is bound to, or 0."""
        return int.from_bytes(self.identity[36:40], "little")

    @property
    def endpoint(self) -> Endpoint:
        is_link_local = self.family == socket.AF_INET6 and self.local[0] == 0xFE and self.local[1] >> 6 == 2
        host = with_scope(socket.inet_ntop(self.family, self.local), self.device if is_link_local else 0)
        return Endpoint(self.protocol == socket.IPPROTO_TCP, host, self.port)

    @property
    def cookie(self) -> int:
        return int.from_bytes(self.identity[40:], "little")


def _in_any(cgroups: Collection[int]) -> bytes:
    """A test that the kernel runs on each socket. Jumping to its end accepts, and jumping past the end rejects."""
    code = b""
    for number in cgroups:
        accept = _OPERATION.pack(_JUMP, 4, len(code) + 4) if code else b""
        code = _OPERATION.pack(_IN_CGROUP, 12, 16) + number.to_bytes(8, "little") + accept + code
    return netlink.attribute(_BYTECODE, code)


def _dump(family: int, protocol: int, states: int, port: int = 0, test: bytes = b"") -> list[Entry]:
    body = _REQUEST.pack(family, protocol, 1 << _MEMORY_INFO - 1, states, port.to_bytes(2, "big")) + test
    found = []
    for reply in netlink.request(netlink.SOCK_DIAG, _BY_FAMILY, body, dump=True):
        state, identity, uid, inode = _REPLY.unpack_from(reply)
        found.append(Entry(family, protocol, identity, inode, state, reply[_REPLY.size :], uid))
    return found


def listeners(
    protocols: tuple[int, ...] = (socket.IPPROTO_TCP, socket.IPPROTO_UDP),
    port: int = 0,
    cgroups: Collection[int] | None = None,
) -> list[Entry]:
    """Listening TCP sockets and bound UDP ones: all, or those on a port, or those in the cgroups with these ids."""
    test = _in_any(cgroups) if cgroups and len(cgroups) <= _MAX_CGROUPS else b""
    found = []
    for protocol in protocols:
        states = 1 << _LISTEN if protocol == socket.IPPROTO_TCP else 1 << _CLOSE | 1 << _ESTABLISHED
        for family in (socket.AF_INET, socket.AF_INET6)[: 1 + socket.has_ipv6]:
            found += _dump(family, protocol, states, port, test)
    return found if cgroups is None else [entry for entry in found if entry.cgroup in cgroups]


def connections(family: int, local: bytes, port: int) -> list[Entry]:
    """The TCP connections to a listener's address, accepted or not."""
    found = _dump(family, socket.IPPROTO_TCP, 0xFFF & ~(1 << _LISTEN | 1 << _TIME_WAIT | 1 << _CLOSE), port)
    return [entry for entry in found if entry.port == port and (not any(local) or entry.local == local)]


def destroy(entry: Entry) -> None:
    netlink.request(netlink.SOCK_DIAG, _DESTROY, _REQUEST.pack(entry.family, entry.protocol, 0, 0, entry.identity))
