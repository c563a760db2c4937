"""Plays each packet to a socket of the kind that would have received it, and reads the filter's verdict."""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...addresses import prefixes
from ...addresses.listen import Listen
from ...addresses.values import Knock
from ...errors import Error
from ...kernel import privileges
from ...kernel.sockets import Endpoint
from ...knock import token
from ...rules.model import Place, Policy, Reads
from ...systemd.origin import Origin
from . import packets
from .clocked_filter import ClockedFilter
from .network import PrivateNetwork
from .packets import ACK, RST, SYN, Packet, Transport

# Reasons of the replay's own. All others are those that `status` counts.
UNFILTERED, ESTABLISHED, FRAGMENT, INVALID = "unfiltered", "established", "fragment", "invalid"
_PASSING = ("passed", UNFILTERED, ESTABLISHED, FRAGMENT)
_NOTES = {
    "truncated": "packets that were captured only in part, and were filled up with zeros (use `tcpdump -s 0`)",
    "midstream": "TCP packets whose handshake is not in the capture, and that were judged as a listener would",
    "replies": "packets that look like replies, and were judged as incoming (use --listen to name the service)",
    "refused": "TCP packets of connections whose SYN was dropped, which would not have been sent",
    FRAGMENT: "fragments whose verdict is that of the fragment that completes their packet",
}
Flow = tuple[Endpoint, Endpoint]  # The client, then the service.


class Result(NamedTuple):
    packet: Packet
    reason: str
    dry_run: bool = False  # It passes only because of a dry run.

    @property
    def passes(self) -> bool:
        return self.dry_run or self.reason in _PASSING


def _matches(listen: Listen, where: Endpoint) -> bool:
    if (listen.tcp, listen.port) != (where.tcp, where.port):
        return False
    if listen.host in ("", "::"):
        return True
    wanted = prefixes.parse_address(listen.host).packed
    return wanted == where.packed or (not any(wanted) and where.family == socket.AF_INET)


class Player:
    """`listens` are the service's addresses. Without any, every destination is the service's."""

    def __init__(self, path: str, policy: Policy, origin: Origin, listens: list[Listen], via: str | None) -> None:
        policy.refuse(
            lambda rule: not rule.places & Place.SOCKET, "a replay judges incoming packets only; leave it out"
        )
        if not via:
            why = "a capture does not say where its packets arrived; give --via INTERFACE"
            policy.refuse(lambda rule: rule.reads == Reads.INTERFACE, why)
        self._path, self._policy, self._listens = path, policy, listens
        self._knocks = {knock for part in policy.parts for knock in part.sequence}
        self._handshakes: dict[Flow, int] = {}  # How many packets of each have passed, or -1 after a dropped SYN.
        self._flows: set[Flow] = set()
        self._first_fragments: dict[tuple[object, ...], Transport] = {}
        self._noted = Counter[str]()

        families, variants = set(), set()
        for packet in packets.read(path):  # This also finds a damaged file before anything is printed.
            if packet.is_tcp_or_udp:
                families.add(socket.AF_INET6 if ":" in str(packet.source) else socket.AF_INET)
            if packet.transport and (variant := self._variant(packet.transport)) in ("tcp", "udp"):
                variants.add(str(variant))
        if not privileges.has(privileges.SYS_ADMIN):
            raise Error("a replay needs a network namespace of its own; run this as root")
        self._network = PrivateNetwork(via or "lo", set(map(int, families)))
        self._filter = ClockedFilter(policy, origin, sorted(variants) or ["udp"], via)

    def _variant(self, transport: Transport) -> str | None:
        """The program on the socket that gets a packet, or None if the port is closed."""
        where = transport.destination
        tcp_twin = where._replace(tcp=True)
        has_keys = not where.tcp and bool(self._policy.section(tcp_twin.slot).keys)
        if self._listens:
            if any(_matches(listen, where) for listen in self._listens):
                return "tcp" if where.tcp else "udp"
            return "tokens" if has_keys and any(_matches(listen, tcp_twin) for listen in self._listens) else None
        if Knock(where.port, where.tcp) in self._knocks or not where.port:
            return None
        if has_keys and not self._policy.section(where.slot).keys and token.looks_like_one(transport.payload):
            return "tokens"
        return "tcp" if where.tcp else "udp"

    def _send(self, packet: Packet, expects_count: bool) -> str | None:
        self._filter.set_time(packet.time)
        with suppress(OSError):  # The kernel refuses some malformed packets at once.
            self._network.send(packet)
        reason = self._filter.new_reason()
        if not reason and expects_count:  # On a busy machine, a kernel thread may finish the packet.
            time.sleep(0.005)
            reason = self._filter.new_reason()
        return reason

    def _transport(self, packet: Packet) -> Transport | None:
        if packet.fragment_id is None:
            return packet.transport
        key = (packet.source, packet.destination, packet.fragment_id)
        if packet.transport:
            self._first_fragments[key] = packet.transport
        return self._first_fragments.get(key)

    def _follow(self, transport: Transport, passed: bool) -> None:
        """A listener judges the SYN and the ACK that ends the handshake. Then the connection is established."""
        flow = (transport.source, transport.destination)
        if not self._listens and flow[::-1] in self._flows and flow not in self._flows:
            self._noted["replies"] += 1
            return
        self._flows.add(flow)
        if not transport.source.tcp:
            return
        if transport.flags & (SYN | ACK | RST) == SYN:
            self._handshakes[flow] = 1 if passed else -1
        elif flow not in self._handshakes:
            self._noted["midstream"] += 1
        elif self._handshakes[flow] < 0:
            self._noted["refused"] += 1
        elif passed and transport.flags & (SYN | ACK | RST) == ACK:
            self._handshakes[flow] = 2

    def _judge(self, packet: Packet) -> Result:
        if packet.is_outgoing or not packet.is_tcp_or_udp:
            return Result(packet, UNFILTERED)
        is_whole = packet.fragment_id is None
        if (transport := self._transport(packet)) is None:
            if not is_whole:
                self._send(packet, False)
            return Result(packet, INVALID if is_whole else FRAGMENT)
        source, destination = transport.source, transport.destination
        if (destination, source) in self._handshakes and (source, destination) not in self._handshakes:
            return Result(packet, UNFILTERED)  # The other direction of a connection.
        if (variant := self._variant(transport)) is None:
            reason = self._send(packet, False)
            is_knock = Knock(destination.port, destination.tcp) in self._knocks
            return Result(packet, reason or ("knock" if is_knock else UNFILTERED))

        is_established = self._handshakes.get((source, destination)) == 2 and not transport.flags & SYN
        try:
            if is_established:
                sock = self._network.connection(destination, source)
            else:
                sock = self._network.listener(destination)
        except OSError:  # No socket can have such an address.
            return Result(packet, INVALID)
        is_counted = is_whole and not is_established and variant != "tokens"
        with sock:
            self._filter.attach(sock, variant)
            reason = self._send(packet, is_counted)
        if not reason and is_counted:
            reason = INVALID
        elif not reason:
            reason = FRAGMENT if not is_whole else ESTABLISHED if is_established else UNFILTERED
        section = self._policy.section(destination.slot)
        is_token = variant == "tokens" or (bool(section.keys) and token.looks_like_one(transport.payload))
        result = Result(packet, reason, section.dry_run and reason not in (*_PASSING, INVALID) and not is_token)
        self._noted["truncated"] += packet.is_truncated
        self._follow(transport, result.passes)
        return result

    def play(self) -> Iterator[Result]:
        for packet in packets.read(self._path):
            result = self._judge(packet)
            self._noted[FRAGMENT] += result.reason == FRAGMENT
            yield result

    def caveats(self) -> list[str]:
        """What the replay could not judge as the real service would have."""
        return [f"{text}: {self._noted[kind]}" for kind, text in _NOTES.items() if self._noted[kind]]
