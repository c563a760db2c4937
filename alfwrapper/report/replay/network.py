"""The private network that a capture is played into.

It is a new network namespace whose only interface is its loopback, so nothing can leave it. Packets that carry
our mark are local, whatever their destination. No other packet has a route, so the kernel cannot reply, and
each packet that we send is the only one that a filter sees.
"""

from __future__ import annotations

import ctypes
import ipaddress
import os
import socket
import struct

from ...errors import Error
from ...kernel import netlink
from ...kernel.sockets import Endpoint
from .packets import IPV4, IPV6, Packet

IFINDEX = 1
_MARK = 1
_CLONE_NEWNET = 0x40000000
_SOL_PACKET, _PACKET_VNET_HDR, _NEEDS_CHECKSUM = 263, 15, 1
_TCP_REPAIR, _IP_TRANSPARENT = 19, 19
_SET_LINK, _NEW_ROUTE, _NEW_RULE, _DELETE_RULE = 19, 24, 32, 33
_LINK_NAME, _LINK_UP, _ROUTE_INTERFACE, _RULE_MARK = 3, 1, 4, 10
_ADD_PROPERTY, _PROPERTIES, _ALTERNATIVE_NAME, _NAME_SIZE = 108, 0x8000 | 52, 53, 16
_LOCAL_TABLE, _TO_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE = 255, 1, 4, 254, 2
_ETHERNET_HEADER = 14


def _configure(kind: int, body: bytes) -> None:
    try:
        netlink.request(netlink.ROUTE, kind, body, create=kind == _NEW_ROUTE)
    except OSError as error:
        raise Error(
            f"the private network cannot be set up ({error.strerror}); the kernel needs policy routing"
        ) from None


def _route_marked_packets_only(family: int) -> None:
    rule = struct.pack("=B3xB2xB4x", family, _LOCAL_TABLE, _TO_TABLE)
    _configure(_DELETE_RULE, rule)
    _configure(_NEW_RULE, rule + netlink.attribute(_RULE_MARK, struct.pack("=I", _MARK)))
    route = struct.pack("=B3x4B4x", family, _LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE)
    _configure(_NEW_ROUTE, route + netlink.attribute(_ROUTE_INTERFACE, struct.pack("=I", IFINDEX)))


def _address(where: Endpoint) -> tuple[str, int] | tuple[str, int, int, int]:
    return (where.host, where.port) if where.family == socket.AF_INET else (where.host, where.port, 0, IFINDEX)


class PrivateNetwork:
    """Creating one moves this thread into it for good."""

    def __init__(self, interface: str, families: set[int]) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            raise Error(f"a replay needs a network namespace of its own ({cause}); run this as root")
        # A new namespace inherits these from the host.
        for setting, value in (("rp_filter", 0), ("src_valid_mark", 0), ("route_localnet", 1)):
            for scope in ("all", "lo"):
                with open(f"/proc/sys/net/ipv4/conf/{scope}/{setting}", "w") as file:
                    file.write(str(value))
        name, link = os.fsencode(interface) + b"\0", struct.pack("=4xiII", IFINDEX, _LINK_UP, _LINK_UP)
        if len(name) > _NAME_SIZE:
            _configure(_ADD_PROPERTY, link + netlink.attribute(_PROPERTIES, netlink.attribute(_ALTERNATIVE_NAME, name)))
            interface, name = "lo", b"lo\0"
        _configure(_SET_LINK, link + netlink.attribute(_LINK_NAME, name))
        for family in families:
            _route_marked_packets_only(family)
        self._sender = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self._sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, _MARK)
        self._sender.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        self._interface = interface
        # The kernel finishes a packet on the CPU that sent it.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def listener(self, where: Endpoint) -> socket.socket:
        sock = socket.socket(where.family, socket.SOCK_STREAM if where.tcp else socket.SOCK_DGRAM)
        sock.bind(("", where.port))
        if where.tcp:
            sock.listen()
        elif ipaddress.ip_address(where.host).is_multicast:
            is_ipv4 = where.family == socket.AF_INET
            join = (
                (socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP)
                if is_ipv4
                else (socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP)
            )
            sock.setsockopt(*join, struct.pack("=4s4xi" if is_ipv4 else "=16si", where.packed, IFINDEX))
        return sock

    def connection(self, local: Endpoint, peer: Endpoint) -> socket.socket:
        """An established TCP socket. In repair mode, connect() and close() send nothing."""
        sock = socket.socket(local.family)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        sock.setsockopt(socket.IPPROTO_IP, _IP_TRANSPARENT, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, _MARK)
        sock.bind(_address(local))
        sock.connect(_address(peer))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 0)
        return sock

    def send(self, packet: Packet) -> None:
        """The checksum is declared good, because captures often have unfinished ones."""
        offload = bytes(10)
        if packet.transport and packet.fragment_id is None:
            start, field = _ETHERNET_HEADER + packet.transport.offset, 16 if packet.transport.source.tcp else 6
            offload = struct.pack("=B5xHH", _NEEDS_CHECKSUM, start, field)
        protocol = IPV4 if packet.data[0] >> 4 == 4 else IPV6
        ethernet = struct.pack(">6x6sH", packet.source_mac, protocol)
        self._sender.sendto(offload + ethernet + packet.data, (self._interface, protocol))
