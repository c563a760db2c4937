"""Clears out what a socket queued before its filter was on.

A queue can only be taken from at its head. So it is taken from until all that
is left is known to be allowed, and no further.
"""

from __future__ import annotations

import socket
from collections import Counter
from contextlib import closing, suppress

from ...addresses import prefixes
from ...bpf.kernel_filter import KernelFilter
from ...kernel import diag, sockets
from ...kernel.resetter import Resetter, backlog
from ...knock import token
from ...rules import ranges
from ...rules.model import ALLOW, NOT_LISTED, TRUST, Policy, Reads
from .. import live

_SO_PEEK_OFF = 42


class Admission:
    """Judges by the sender's address, which is all that is known of what is queued."""

    def __init__(self, policy: Policy, loaded: KernelFilter | None) -> None:
        self._policy, self._ranges = policy, ranges.of(policy)
        self._live = live.View(loaded) if loaded and live.stamp(loaded) != live.EMPTY else None

    def _listing(self, peer: prefixes.Prefix) -> int:
        listing = self._ranges[peer.version].find(peer.network) >> 6
        entry = live.finding(self._live, peer) if self._live and listing != TRUST else None
        return entry.listing if entry else listing

    def _allows(self, peer: prefixes.Prefix) -> bool:
        policy = self._policy
        if any(rule.is_condition and rule.reads != Reads.TIMING for rule in policy.rules.values()):
            return False
        listing = self._listing(peer)
        return listing == ALLOW or (listing == NOT_LISTED and not policy.closed)

    def is_token(self, payload: bytes) -> bool:
        return bool(self._policy.keys) and token.looks_like_one(payload)

    def unwanted(self, peers: list[prefixes.Prefix]) -> list[bool]:
        # Ports are not known here, so each queued datagram counts as a flow.
        rate = min(filter(None, (self._policy.rate, self._policy.flow_rate)), key=lambda each: each.burst, default=None)
        so_far = Counter[prefixes.Prefix]()
        found = []
        for peer in peers:
            if self._listing(peer) == TRUST and not self._policy.filter:
                found.append(False)
                continue
            source = peer.widened(min(peer.length, 64))
            so_far[source] += 1
            found.append(not self._allows(peer) or bool(rate and so_far[source] > rate.burst))
        return found


def _queued_peers(sock: socket.socket) -> list[prefixes.Prefix] | None:
    """None unless the whole queue is accounted for. A client that has reset is queued, but not listed."""
    where, before = sockets.endpoint(sock), backlog(sock)
    try:
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT) or not sockets.in_this_namespace(sock):
            return None
        waiting = [entry for entry in diag.connections(sock.family, where.packed, where.port) if entry.is_queued]
        rivals = [
            entry
            for entry in diag.listeners((socket.IPPROTO_TCP,), where.port)
            if (entry.family, entry.port) == (sock.family, where.port)
        ]
    except OSError:
        return None
    if sum(entry.local == where.packed or not any(where.packed) for entry in rivals) != 1:
        return None
    return [prefixes.from_packed(entry.peer) for entry in waiting] if len(waiting) == before == backlog(sock) else None


def _clear_tcp(sock: socket.socket, admission: Admission) -> None:
    left = backlog(sock)  # Whoever comes later has passed the filter.
    with closing(Resetter(sock)) as resetter:
        while left := min(left, backlog(sock)):
            peers = _queued_peers(sock)
            unwanted = [peer for peer, flag in zip(peers or (), admission.unwanted(peers or [])) if flag]
            sources, count = set(unwanted), max(1, left // 8) if peers is None else len(unwanted)
            if not count:
                return
            # Their order is unknown, so take connections until the unwanted ones have come out. If the
            # queue shrinks by itself, the program is accepting too, and the list must be fetched again.
            while count and 0 < left <= backlog(sock):
                left -= 1
                if (host := resetter.reset_first()) is None:
                    return
                if peers is None or prefixes.parse_address(host) in sources:
                    count -= 1


def _clear_udp(sock: socket.socket, admission: Admission, interrupted: bool) -> None:
    peers: list[prefixes.Prefix] = []
    tokens = []
    limit = sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 256 + 2  # More than the buffer can hold.
    offset = sock.getsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF)
    sock.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 0)
    try:
        with suppress(BlockingIOError):
            while len(peers) < limit:
                data, peer = sock.recvfrom(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                peers.append(prefixes.parse_address(peer[0]))
                tokens.append(admission.is_token(data))
    finally:
        sock.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, offset)
    unwanted = [place for place, pair in enumerate(zip(admission.unwanted(peers), tokens), 1) if any(pair)]
    # An empty datagram can be peeked at only once, so after an interrupted start some may be hidden.
    with suppress(BlockingIOError):
        for _ in range(limit if interrupted else max(unwanted, default=0)):
            sock.recv(1, socket.MSG_DONTWAIT)


def clear(sock: socket.socket, policy: Policy, was_locked: bool, loaded: KernelFilter | None) -> None:
    """Wait for the packets in flight first. `loaded` is a new filter, which may have started with kept entries."""
    if (section := policy.section(sockets.endpoint(sock).slot)).dry_run:
        return
    if sockets.is_tcp(sock):
        _clear_tcp(sock, Admission(section, loaded))
    else:
        _clear_udp(sock, Admission(section, loaded), interrupted=was_locked and not sockets.mark(sock))
