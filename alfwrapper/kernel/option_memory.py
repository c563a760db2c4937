"""How much option memory each socket uses. A filter is charged to it, so a socket that uses none has no filter."""

from __future__ import annotations

import socket
import struct

from . import netlink

_BY_FAMILY, _MEMORY_INFO = 20, 7
_LISTEN, _CLOSE, _ESTABLISHED = 1 << 10, 1 << 7, 1 << 1


def by_cookie() -> dict[int, int]:
    """For listening TCP sockets and bound UDP ones. Unlike getsockopt(), this needs no copy of the socket."""
    found = {}
    for protocol, states in ((socket.IPPROTO_TCP, _LISTEN), (socket.IPPROTO_UDP, _CLOSE | _ESTABLISHED)):
        for family in (socket.AF_INET, socket.AF_INET6)[: 1 + socket.has_ipv6]:
            request = struct.pack("=BBBxI48x", family, protocol, 1 << _MEMORY_INFO - 1, states)
            for reply in netlink.request(netlink.SOCK_DIAG, _BY_FAMILY, request, dump=True):
                if sizes := netlink.attributes(reply[72:]).get(_MEMORY_INFO):
                    found[int.from_bytes(reply[44:52], "little")] = struct.unpack_from("=24xI", sizes)[0]
    return found
