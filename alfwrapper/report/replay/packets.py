"""The IP packet in a captured frame, and what the replay must know about it."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import Error
from ...kernel.sockets import Endpoint
from . import capture

IPV4, IPV6 = 0x0800, 0x86DD
SYN, RST, ACK = 0x02, 0x04, 0x10
_VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
_ETHERNET, _LINUX_COOKED, _LINUX_COOKED_2 = 1, 113, 276
# Link types that put a fixed header before the IP packet: BSD loopback, and the numbers for raw IP.
_HEADER_SIZES = {0: 4, 108: 4, 12: 0, 14: 0, 101: 0, 228: 0, 229: 0}
_FRAGMENT_HEADER = 44
_NO_MAC = bytes(6)


class Transport(NamedTuple):
    source: Endpoint
    destination: Endpoint
    offset: int  # Of the TCP or UDP header, in the IP packet.
    flags: int  # Of TCP.
    payload: bytes


class Packet(NamedTuple):
    number: int
    time: int
    source: str | None = None  # None for a frame that holds no IP packet.
    destination: str | None = None
    data: bytes = b""  # The IP packet.
    source_mac: bytes = _NO_MAC
    is_outgoing: bool = False  # Only some link types record this.
    is_truncated: bool = False  # The capture lacks its end, and `data` is filled up with zeros.
    is_tcp_or_udp: bool = False
    transport: Transport | None = None  # None for other protocols, later fragments and broken headers.
    fragment_id: int | None = None


def _strip_link(frame: capture.Frame) -> tuple[bytes, bytes, bool]:
    """The IP packet if there is one, the source's MAC address, and whether the capturing host sent it."""
    data, direction = frame.data, None
    if frame.link_type in _HEADER_SIZES:
        return data[_HEADER_SIZES[frame.link_type] :], _NO_MAC, False
    if frame.link_type == _ETHERNET:
        (mac, protocol), at = struct.unpack_from(">6x6sH", data), 14
    elif frame.link_type == _LINUX_COOKED:
        (direction, mac, protocol), at = struct.unpack_from(">H4x6s2xH", data), 16
    else:
        (protocol, direction, mac), at = struct.unpack_from(">H8xBx6s", data), 20
    while protocol in _VLAN_TAGS:
        (protocol,), at = struct.unpack_from(">2xH", data, at), at + 4
    return data[at:] if protocol in (IPV4, IPV6) else b"", mac, direction == socket.PACKET_OUTGOING


def _transport(packet: Packet, tcp: bool, offset: int) -> Transport | None:
    header = packet.data[offset:]
    size = header[12] >> 4 << 2 if tcp and len(header) >= 20 else 8
    if not (20 if tcp else 8) <= size <= len(header):
        return None
    ports = struct.unpack_from(">HH", header)
    source, destination = (
        Endpoint(tcp, str(host), port) for host, port in zip((packet.source, packet.destination), ports)
    )
    return Transport(source, destination, offset, header[13] if tcp else 0, header[size:])


def _parse(dpkt: Any, number: int, frame: capture.Frame) -> Packet:
    data, mac, is_outgoing = _strip_link(frame)
    version = data[0] >> 4
    if version == 4:
        ip = dpkt.ip.IP(data)
        family, offset, length = socket.AF_INET, 4 * ip.hl, ip.len or len(data)
        fragment_id, is_first = ip.id if ip.mf or ip.offset else None, not ip.offset
        # A sender that leaves the work to its network card is captured with no checksum, and perhaps no length.
        header = data[:2] + struct.pack(">H", length) + data[4:10] + bytes(2) + data[12:offset]
        data = header[:10] + struct.pack(">H", dpkt.in_cksum(header)) + data[12:]
    elif version == 6:
        ip = dpkt.ip6.IP6(data)
        offset = 40 + sum(extension.length for extension in ip.all_extension_headers)
        family, length, fragment = socket.AF_INET6, 40 + ip.plen, ip.extension_hdrs.get(_FRAGMENT_HEADER)
        fragment_id, is_first = None if fragment is None else fragment.id, fragment is None or not fragment.frag_off
    else:
        return Packet(number, frame.time)
    protocol = getattr(ip, "p", None)
    packet = Packet(
        number,
        frame.time,
        source=socket.inet_ntop(family, ip.src),
        destination=socket.inet_ntop(family, ip.dst),
        data=data[:length].ljust(length, b"\0"),
        source_mac=mac,
        is_outgoing=is_outgoing,
        is_truncated=len(data) < length,
        is_tcp_or_udp=protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP),
        fragment_id=fragment_id,
    )
    if packet.is_tcp_or_udp and is_first:
        return packet._replace(transport=_transport(packet, protocol == socket.IPPROTO_TCP, offset))
    return packet


def read(path: str) -> Iterator[Packet]:
    """One for each frame, numbered from 1 as in tcpdump and Wireshark."""
    dpkt = capture.import_dpkt()
    for number, frame in enumerate(capture.frames(path), 1):
        if frame.link_type not in (_ETHERNET, _LINUX_COOKED, _LINUX_COOKED_2, *_HEADER_SIZES):
            fix = "capture on an Ethernet, tunnel or loopback interface, or with `tcpdump -i any`"
            raise Error(f"{path}: packet {number} has link type {frame.link_type}, which cannot be replayed; {fix}")
        try:
            packet = _parse(dpkt, number, frame)
        except (dpkt.Error, struct.error, IndexError, AttributeError):  # dpkt raises all of these for broken headers.
            packet = Packet(number, frame.time)
        yield packet
