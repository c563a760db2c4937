"""The packets of each kind of knock."""

from __future__ import annotations

import errno
import os
import socket
import struct
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ..addresses.values import Knock
from ..errors import Error

_TCP_FASTOPEN_NO_COOKIE = 34
_GAP = 0.005  # Keeps the network from reordering a sequence.
SENDS_TOKEN_IN_SYN = sys.platform == "linux"
PENDING = {0, errno.EINPROGRESS, errno.EWOULDBLOCK}


class Target(NamedTuple):
    family: int
    address: tuple[Any, ...]

    def at(self, port: int) -> tuple[Any, ...]:
        return (self.address[0], port, *self.address[2:])

    def socket(self, tcp: bool) -> socket.socket:
        sock = socket.socket(self.family, socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM)
        sock.setblocking(False)
        return sock


def _tap(target: Target, knock: Knock, source_port: int = 0) -> None:
    """One SYN or one datagram. The socket is closed before it can send a second."""
    with target.socket(knock.tcp) as sock:
        if source_port:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                sock.bind(("", source_port))
            except OSError as error:
                fix = "a source port must be free, and from 1024 up unless you are root"
                raise Error(f"cannot knock from port {source_port}: {error.strerror}; {fix}") from None
        if knock.tcp:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if os.name == "nt" else "ii", 1, 0))
            sock.connect_ex(target.at(knock.port))
        else:
            sock.sendto(b"\0", target.at(knock.port))
        time.sleep(_GAP)  # Before the close, which could cancel a SYN that the system has not sent yet.


def sequence(target: Target, knocks: list[Knock], copies: int) -> None:
    """A repeated knock does no harm, and makes up for a lost one."""
    for knock in knocks:
        for _ in range(copies):
            _tap(target, knock)


def source_ports(target: Target, knocks: list[Knock], copies: int, tcp: bool) -> None:
    for knock in knocks:
        for _ in range(copies):
            _tap(target, Knock(target.address[1], tcp), knock.port)


def token_in_syn(target: Target, token: bytes) -> None:
    """Does nothing where the system cannot put data in a SYN."""
    if SENDS_TOKEN_IN_SYN:
        with suppress(OSError), target.socket(tcp=True) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_FASTOPEN_NO_COOKIE, 1)
            sock.sendto(token, socket.MSG_FASTOPEN, target.address)


def token_in_datagram(target: Target, token: bytes) -> None:
    with target.socket(tcp=False) as sock:
        sock.sendto(token, target.address)
