"""Clears out what a socket queued before its filter was on.

A queue can only be taken from at its head. So it is taken from until all that
is left is known to be allowed, and no further.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
from collections import Counter
from contextlib import suppress

from ..bpf.image import TableImage
from ..kernel import diag, sockets
from ..knock import token
from ..parsing import prefixes
from ..rules.model import ALLOW, NOT_LISTED, TRUST, Policy, Reads
from ..rules.ranges import Ranges

_SO_PEEK_OFF = 42


class Admission:
    """Judges by the sender's address, which is all that is known of what is queued."""

    def __init__(self, policy: Policy, ranges: dict[int, Ranges]) -> None:
        self._policy, self._ranges = policy, ranges

    def _listing(self, peer: prefixes.Prefix) -> int:
        return self._ranges[peer.version].find(peer.network) >> 6

    def _allows(self, peer: prefixes.Prefix) -> bool:
        policy = self._policy
        if any(rule.is_condition and rule.reads != Reads.TIMING for rule in policy.rules.values()):
            return False
        listing = self._listing(peer)
        return listing == ALLOW or (listing == NOT_LISTED and not policy.closed)

    def is_token(self, payload: bytes) -> bool:
        return bool(self._policy.keys) and token.looks_like_one(payload)

    def unwanted(self, peers: list[prefixes.Prefix]) -> list[bool]:
        rate, so_far = self._policy.rate, Counter[prefixes.Prefix]()
        found = []
        for peer in peers:
            if self._listing(peer) == TRUST and not self._policy.filter:
                found.append(False)
                continue
            source = peer.widened(min(peer.length, 64))
            so_far[source] += 1
            found.append(not self._allows(peer) or bool(rate and so_far[source] > rate.burst))
        return found


def reset(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("=ii", 1, 0))
    connection.close()


def _backlog(sock: socket.socket) -> int:
    """A listener's tcpi_unacked."""
    return int.from_bytes(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 28)[24:], "little")


def _give_up(*_: object) -> None:
    raise BlockingIOError


def _reset_head(sock: socket.socket) -> None:
    """A running program may take the connection first, and its socket may be a blocking one."""
    previous = signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, 1 if os.get_blocking(sock.fileno()) else 0)
    try:
        connection, _ = sock.accept()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    reset(connection)


def _queued_peers(sock: socket.socket) -> list[prefixes.Prefix] | None:
    """None unless the whole queue is accounted for. A client that has reset is queued, but not listed."""
    where, before = sockets.endpoint(sock), _backlog(sock)
    try:
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT) or not sockets.in_this_namespace(sock):
            return None
        waiting = [entry for entry in diag.connections(sock.family, where.packed, where.port) if entry.is_queued]
        rivals = [
            entry
            for entry in diag.listeners((socket.IPPROTO_TCP,))
            if (entry.family, entry.port) == (sock.family, where.port)
        ]
    except OSError:
        return None
    if sum(entry.local == where.packed or not any(where.packed) for entry in rivals) != 1:
        return None
    return [prefixes.from_packed(entry.peer) for entry in waiting] if len(waiting) == before == _backlog(sock) else None


def _clear_tcp(sock: socket.socket, admission: Admission) -> None:
    left = _backlog(sock)  # Whoever comes later has passed the filter.
    with suppress(BlockingIOError):
        while left:
            peers = _queued_peers(sock)
            # Their order is unknown, but at least this many must go.
            count = max(1, left // 8) if peers is None else sum(admission.unwanted(peers))
            if not count:
                return
            for _ in range(min(count, left)):
                left -= 1
                with suppress(ConnectionAbortedError):
                    _reset_head(sock)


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


def clear(listeners: list[socket.socket], policy: Policy, image: TableImage, again: bool) -> None:
    sockets.wait_for_packets_in_flight()
    for sock in listeners:
        slot = sockets.endpoint(sock).slot
        if policy.section(slot).dry_run:
            continue
        admission = Admission(policy.section(slot), image.ranges(slot))
        if sockets.is_tcp(sock):
            _clear_tcp(sock, admission)
        else:
            _clear_udp(sock, admission, interrupted=again and not sockets.mark(sock))
