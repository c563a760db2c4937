"""The packets with which a closed port answers: a reset for TCP, and ICMP's "port unreachable" for UDP."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

_HOPS = 64
_RESET_AND_ACK = 0x14
_ICMP = {socket.AF_INET: (socket.IPPROTO_ICMP, 3, 3), socket.AF_INET6: (socket.IPPROTO_ICMPV6, 1, 4)}


def _with_checksum(message: bytes, at: int, pseudo_header: bytes = b"") -> bytes:
    """Adding words with the carry wrapped around is the same as taking the remainder. The length is even."""
    checksum = -int.from_bytes(pseudo_header + message, "big") % 0xFFFF
    return message[:at] + checksum.to_bytes(2, "big") + message[at + 2 :]


class Arrival(NamedTuple):
    """A SYN or a datagram."""

    protocol: int
    network: bytes  # Its IP header, without options or extensions. More bytes may follow.
    transport: bytes  # The first eight bytes of the next header.

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET if self.network[0] >> 4 == 4 else socket.AF_INET6

    @property
    def source(self) -> bytes:
        return self.network[12:16] if self.family == socket.AF_INET else self.network[8:24]

    @property
    def destination(self) -> bytes:
        return self.network[16:20] if self.family == socket.AF_INET else self.network[24:40]

    @property
    def port(self) -> int:
        return int.from_bytes(self.transport[2:4], "big")

    def _reset(self) -> bytes:
        their_port, our_port, sequence = struct.unpack("!HHI", self.transport)
        return struct.pack("!HH4xIBB6x", our_port, their_port, (sequence + 1) % 2**32, 5 << 4, _RESET_AND_ACK)

    def _quotation(self) -> bytes:
        """The header is made to say that the UDP header comes right behind it."""
        if self.family == socket.AF_INET6:
            return self.network[:6] + bytes([self.protocol]) + self.network[7:40] + self.transport
        return _with_checksum(b"\x45" + self.network[1:10] + bytes(2) + self.network[12:20], 10) + self.transport

    def answer(self) -> bytes:
        """From its IP header on, in which the kernel fills in IPv4's length and checksum."""
        if self.protocol == socket.IPPROTO_TCP:
            protocol, message, checksum_at = self.protocol, self._reset(), 16
        else:
            protocol, *type_and_code = _ICMP[self.family]
            message, checksum_at = struct.pack("!BB6x", *type_and_code) + self._quotation(), 2
        ends = self.destination + self.source
        pseudo_header = b"" if protocol == socket.IPPROTO_ICMP else ends + struct.pack("!HH", protocol, len(message))
        if self.family == socket.AF_INET:
            start = struct.pack("!B7xBB2x", 0x45, _HOPS, protocol)
        else:
            start = struct.pack("!B3xHBB", 0x60, len(message), protocol, _HOPS)
        return start + ends + _with_checksum(message, checksum_at, pseudo_header)
