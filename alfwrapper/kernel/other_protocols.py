"""The IP sockets that listen with a protocol other than TCP and UDP. Asking sock_diag would load their modules."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_UNCONNECTED, _LISTENING = "07", "10"
# Raw sockets for ICMP and IGMP hear what the kernel answers anyway, and IPPROTO_RAW only sends.
_HOUSEKEEPING = (socket.IPPROTO_ICMP, socket.IPPROTO_IGMP, socket.IPPROTO_ICMPV6, socket.IPPROTO_RAW)


class Listener(NamedTuple):
    protocol: str
    host: str
    port: int  # For a raw socket, the number of the IP protocol.
    inode: int


def table(name: str) -> list[list[str]]:
    """The rows of a file in /proc/net, without the heading. It is missing while its module is not loaded."""
    try:
        with open(f"/proc/thread-self/net/{name}") as file:
            return [line.split() for line in file][1:]
    except FileNotFoundError:
        return []


def _host(digits: str) -> str:
    words = struct.iter_unpack(">I", bytes.fromhex(digits))
    packed = b"".join(struct.pack("=I", *word) for word in words)
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def listeners() -> Iterator[Listener]:
    for protocol in ("udplite", "raw"):
        for row in table(protocol) + table(f"{protocol}6"):
            digits, port = row[1].split(":")
            if row[3] == _UNCONNECTED and not (protocol == "raw" and int(port, 16) in _HOUSEKEEPING):
                yield Listener(protocol, _host(digits), int(port, 16), int(row[9]))
    for row in table("sctp/eps"):
        for host in row[8:] if row[3] == _LISTENING else ():
            yield Listener("sctp", host, int(row[5]), int(row[7]))


def has_dccp_sockets() -> bool:
    """They have no table, only a count."""
    return any(row[0].startswith("DCCP") and row[2] != "0" for row in table("protocols"))
