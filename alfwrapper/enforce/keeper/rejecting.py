"""Reject=: the keeper answers what the filter has dropped. See filters/stock/reject.h."""

from __future__ import annotations

import ctypes
import errno
import socket
import struct
import time
from contextlib import suppress
from ipaddress import ip_address

from ...bpf import layouts
from ...errors import Error
from ...kernel import diag
from ...kernel.bpf import Descriptor, Map
from ...kernel.closed_port import Arrival
from ...kernel.shared_ring import SharedRing

_PER_SECOND = 1000
_ROLES = {socket.AF_INET: "answers4", socket.AF_INET6: "answers6"}
_IP_PKTINFO, _IPV6_FREEBIND, _LOOPBACK_INDEX = 8, 78, 1


def open_sockets() -> dict[str, Descriptor]:
    """Raw sockets that only send."""
    opened = {}
    for family, role in _ROLES.items():
        try:
            sock = socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_RAW)
        except OSError as error:
            if family == socket.AF_INET6 and error.errno == errno.EAFNOSUPPORT:  # The machine has no IPv6.
                continue
            fix = "run this as root with CAP_NET_RAW, or remove the rule"
            raise Error(f"Reject= needs a raw socket to answer with: {error.strerror}; {fix}") from None
        if family == socket.AF_INET6:  # A container's address is not one of ours.
            sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_FREEBIND, 1)
        opened[role] = Descriptor(sock.detach())
    return opened


class Rejecter:
    def __init__(self, fds: dict[str, int]) -> None:
        self.ring = SharedRing(Map(fds["rejections"]), ctypes.sizeof(layouts.Rejection))
        self._sockets = {family: socket.socket(fileno=fds[role]) for family, role in _ROLES.items() if role in fds}

    def _answer(self, arrival: Arrival, ifindex: int, cookie: int) -> None:
        client, ours = ip_address(arrival.source), ip_address(arrival.destination)
        if any(each.is_multicast or each.is_unspecified for each in (client, ours)):
            return
        scope = ifindex if client.version == 6 and (client.is_link_local or ours.is_link_local) else 0
        # A cgroup may have sockets in other network namespaces, where such addresses mean someone else.
        is_ambiguous = scope or ifindex == _LOOPBACK_INDEX
        if is_ambiguous and cookie not in (each.cookie for each in diag.listeners((arrival.protocol,), arrival.port)):
            return
        # The source is named so that the answer takes the route that the kernel's own would.
        if client.version == 4:
            route = socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("=I4s4x", 0, ours.packed)
        else:
            route = socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, struct.pack("=16sI", ours.packed, scope)
        self._sockets[arrival.family].sendmsg([arrival.answer()], [route], 0, (str(client), 0))

    def work(self) -> None:
        """While this rests, the small ring fills up, and further packets are dropped in silence."""
        records = self.ring.take()[0]
        for each in map(layouts.Rejection.from_buffer_copy, records):
            arrival = Arrival(each.protocol, bytes(each.network), each.transport.to_bytes(8, "little"))
            with suppress(OSError):  # There may be no route to a forged source.
                self._answer(arrival, each.ifindex, each.cookie)
        time.sleep(len(records) / _PER_SECOND)
