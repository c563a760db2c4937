"""Knocks until the port opens."""

from __future__ import annotations

import errno
import math
import os
import select
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Callable

from ..errors import Error
from .senders import PENDING, Target

Knocker = Callable[[Target, int], None]  # Takes the number of the attempt, from 0.
Opened = tuple[Target, socket.socket]
_SETTLE = 0.01
_RETRY = 0.4
_HANDSHAKES = 5  # Earlier ones stay open, for paths slower than a retry.
_REFUSALS = 3
_FURTHER_ATTEMPTS = 5


def resolve(host: str, port: int, family: int) -> list[Target]:
    try:
        found = socket.getaddrinfo(host.removeprefix("[").removesuffix("]"), port, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Error(f"{host}: {getattr(error, 'strerror', None) or 'not a host name'}; check the name") from None
    return list(dict.fromkeys(Target(family, address) for family, _, _, _, address in found))


def _cause(code: int) -> str:
    if sys.platform == "win32":  # Its C library has no words for a socket's errors.
        from ctypes import FormatError

        return FormatError(code).rstrip(".")
    return os.strerror(code)


class Opener:
    """Takes a host's addresses in turn. Each attempt knocks on one of them, and connects to that same one."""

    def __init__(self, targets: list[Target], knock: Knocker, timeout: float) -> None:
        self._targets, self._knock, self._timeout = targets, knock, timeout
        self._deadline = time.monotonic() + timeout
        self.waiting = dict.fromkeys(targets, 0)  # The addresses that may still open, with their attempts so far.
        self._refusals = Counter[Target]()
        self._handshakes: dict[socket.socket, Target] = {}
        self._failure = 0

    def _finish(self, target: Target) -> None:
        del self.waiting[target]
        for sock in [sock for sock, each in self._handshakes.items() if each == target]:
            self._abandon(sock)

    def _abandon(self, sock: socket.socket) -> None:
        del self._handshakes[sock]
        sock.close()

    def _fail(self, target: Target, code: int) -> None:
        """Under Reject=yes, a knock that was lost or late ends in a refusal too."""
        if self._failure != errno.ECONNREFUSED:  # It says more than the other family's missing route.
            self._failure = code
        self._refusals[target] += 1
        if code != errno.ECONNREFUSED or self._refusals[target] == _REFUSALS:
            self._finish(target)

    def _attempt(self, target: Target) -> Opened | None:
        if self._refusals[target]:
            time.sleep(_RETRY)
        self.waiting[target] += 1
        try:
            self._knock(target, self.waiting[target] - 1)
            time.sleep(_SETTLE)
            sock = target.socket(tcp=True)
        except OSError as error:
            self._fail(target, error.errno or 0)
            return None
        self._handshakes[sock] = target
        if (code := sock.connect_ex(target.address)) not in PENDING:
            self._abandon(sock)
            self._fail(target, code)
            return None
        if len(self._handshakes) > _HANDSHAKES:
            self._abandon(next(iter(self._handshakes)))
        # Windows reports a handshake that failed in the third list.
        _, ready, failed = select.select([], list(self._handshakes), list(self._handshakes), _RETRY)
        for sock in (sock for sock in ready + failed if sock in self._handshakes):
            target, code = self._handshakes.pop(sock), sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code:
                self._finish(target)
                sock.setblocking(True)
                return target, sock
            sock.close()
            self._fail(target, code)
        return None

    def _next(self, most_attempts: float) -> Opened | None:
        while self.waiting and time.monotonic() < self._deadline:
            target = min(self.waiting, key=self.waiting.__getitem__)
            if self.waiting[target] >= most_attempts:
                break
            if opened := self._attempt(target):
                return opened
        return None

    def first(self, hint: str) -> Opened:
        """A connection to the address that opens first. The hint says what to check when a knock has no effect."""
        if opened := self._next(math.inf):
            return opened
        where = f"{', '.join(target.address[0] for target in self._targets)} port {self._targets[0].address[1]}"
        if self.waiting:
            raise Error(f"{where} did not open after {sum(self.waiting.values())} knocks in {self._timeout:g}s; {hint}")
        fix = f"nothing listens there, or the knock failed; {hint}"
        raise Error(
            f"{where}: {_cause(self._failure)}; {fix if self._failure == errno.ECONNREFUSED else 'check the route'}"
        )

    def others(self) -> Iterator[Opened]:
        """After first(). The knock is known to be right, so a silent address gets only a few more attempts."""
        most_attempts = max(self.waiting.values(), default=0) + _FURTHER_ATTEMPTS
        while opened := self._next(most_attempts):
            yield opened

    def close(self) -> None:
        for sock in list(self._handshakes):
            self._abandon(sock)


def knock_blindly(targets: list[Target], knock: Knocker) -> None:
    """UDP has no handshake to confirm with, so knock a few times on every address."""
    failures = []
    for target in targets:
        try:
            for attempt in range(3):
                knock(target, attempt)
                time.sleep(_SETTLE)
        except OSError as error:
            failures.append(f"{target.address[0]}: {error.strerror}; check the route")
    if len(failures) == len(targets):
        raise Error(failures[0])


def relay(sock: socket.socket, host: str) -> None:
    """Join the connection to standard input and output, until the server closes it."""

    def send() -> None:
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    def receive() -> bytes:
        try:
            return sock.recv(1 << 16)
        except OSError as error:
            raise Error(f"the connection to {host} was lost: {error.strerror}") from None

    with suppress(OSError):  # macOS refuses this once the server has reset the connection.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=send, daemon=True).start()
    with open(1, "wb", closefd=False) as output:
        while data := receive():
            output.write(data)
            output.flush()
