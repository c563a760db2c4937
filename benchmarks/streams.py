"""Bulk transfer over one established IPv6 TCP connection."""

from __future__ import annotations

import socket

from . import loops
from .bench import require

_IPV6_MTU = 24
_WARM_UP, _TIMED = 1 << 18, 1 << 20


def transfer(sender: socket.socket, receiver: socket.socket, mtu: int) -> float:
    """Nanoseconds of CPU per byte. Closes both ends: with a new connection in each round,
    no case keeps a lucky place in memory."""
    with receiver, sender:
        require(sender.getsockopt(socket.IPPROTO_IPV6, _IPV6_MTU) == mtu, f"a connection does not have MTU {mtu}")
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # It sets no pacing timers.
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loops.stream(sender, receiver, _WARM_UP)
        return loops.stream(sender, receiver, _TIMED)
