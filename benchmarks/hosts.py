"""A namespace for each contender, so that none pays for another's hooks, and the proof that it filters."""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Sequence
from typing import Callable

from alfwrapper.addresses.prefixes import Prefix

from . import loops
from .bench import PORT, Bench, lab, require, tool
from .lists import LOCAL_SUBNETS, NEIGHBOUR_PREFIXES, Listing

LINK, SERVER, GATEWAY = "veth0", "10.1.0.1", "10.1.0.2"  # As Lab.neighbour makes them.
_ETHERNET = bytes.fromhex("020000000101 020000000102 0800")
_SILENCE, PATIENCE = 0.03, 2.0


class Host:
    """Its clients are on loopback."""

    def __init__(self, bench: Bench, name: str, serve: Callable[[], socket.socket]) -> None:
        bench.progress.show(f"setting up {name}")
        self.name, self.namespace = name, bench.lab.namespace()
        self.clients = self.namespace
        with self.namespace.entered():
            self._wire(bench)
            self.service = bench.enter_context(serve())
        self.service.setblocking(True)
        self.service.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(PATIENCE), 0))

    def _wire(self, bench: Bench) -> None:
        self.address = "::1"
        lab.sh(f"ip -6 route add local {LOCAL_SUBNETS.within} dev lo; echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind")
        tool("ethtool", "-K", "lo", "tso", "off", "gso", "off")

    def connect(self, peer: object, wait: float = PATIENCE) -> tuple[socket.socket, socket.socket]:
        """The client's end, and the server's."""
        with self.clients.entered():
            client = lab.connect(str(peer), to=self.address, wait=wait)
        client.setblocking(True)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return client, self.service.accept()[0]

    def reaches(self, peer: Prefix, wait: float = PATIENCE) -> bool:
        """False only for silence. A refusal is an error, so that a dead service cannot pass for a drop."""
        try:
            for end in self.connect(peer, wait):
                end.close()
        except socket.timeout:
            return False
        return True

    def check(self, listing: Listing) -> None:
        for source in listing.allowed(3):
            require(self.reaches(source), f"{self.name} drops {source}, which is allowed")
        for source in listing.denied(2):
            require(not self.reaches(source, _SILENCE), f"{self.name} passes {source}, which is denied")


class LinkedHost(Host):
    """Its clients are behind a veth, in a namespace that owns their addresses."""

    def _wire(self, bench: Bench) -> None:
        self.address, self.clients = SERVER, bench.lab.neighbour(LINK)
        lab.sh(f"ip route add {NEIGHBOUR_PREFIXES.within} via {GATEWAY}")
        with self.clients.entered():
            lab.sh(f"ip route add local {NEIGHBOUR_PREFIXES.within} dev lo")
            self.wire = bench.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
            self.wire.bind(("eth0", 0))

    def _heard(self, wait: float) -> bool:
        return bool(select.select([self.service], [], [], wait)[0] and self.service.recv(100))

    def reaches(self, peer: Prefix, wait: float = PATIENCE) -> bool:
        if self.service.type == socket.SOCK_STREAM:
            return super().reaches(peer, wait)
        loops.inject(self.wire, [datagram(peer)])
        return self._heard(wait)

    def drop(self, frames: Sequence[bytes]) -> float:
        """Nanoseconds of CPU to send a denied datagram and be rid of it."""
        spent = loops.inject(self.wire, frames)
        require(not self._heard(0), f"{self.name} passes a denied datagram")
        return spent


def _checksum(data: bytes) -> bytes:
    return (-int.from_bytes(data, "big") % 0xFFFF).to_bytes(2, "big")


def _frame(source: Prefix, protocol: int, payload: bytes) -> bytes:
    start = struct.pack(">BxH4xBB", 0x45, 20 + len(payload), 64, protocol)
    ends = source.packed + socket.inet_aton(SERVER)
    return _ETHERNET + start + _checksum(start + ends) + ends + payload


def datagram(source: Prefix) -> bytes:
    """The shortest Ethernet frame."""
    return _frame(source, socket.IPPROTO_UDP, struct.pack(">4H18x", 1000, PORT, 26, 0))


def syn(source: Prefix) -> bytes:
    header = struct.pack(">HHIIBBH", 1000, PORT, source.network, 0, 0x50, 0x02, 65535)
    pseudo = source.packed + socket.inet_aton(SERVER) + struct.pack(">HH", socket.IPPROTO_TCP, 20)
    return _frame(source, socket.IPPROTO_TCP, header + _checksum(pseudo + header) + bytes(2))
