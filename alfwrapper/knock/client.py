"""Knocks until the port opens."""

from __future__ import annotations

import errno
import os
import select
import socket
import threading
import time
from contextlib import suppress
from typing import Callable

from ..errors import Error
from .senders import PENDING, Target

Knocker = Callable[[Target, int], None]  # Takes the number of the attempt, from 0.
_SETTLE = 0.01
_RETRY = 0.4
_HANDSHAKES = 5  # Earlier ones stay open, for paths slower than a retry.


def resolve(host: str, port: int, family: int) -> list[Target]:
    try:
        found = socket.getaddrinfo(host.removeprefix("[").removesuffix("]"), port, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Error(f"{host}: {getattr(error, 'strerror', None) or 'not a host name'}; check the name") from None
    return list(dict.fromkeys(Target(family, address) for family, _, _, _, address in found))


def _start(target: Target) -> socket.socket:
    sock = target.socket(tcp=True)
    if (code := sock.connect_ex(target.address)) not in PENDING:
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


def connect(targets: list[Target], knock: Knocker, timeout: float, hint: str) -> socket.socket:
    """Each attempt knocks on one address, and connects to that same one."""
    deadline = time.monotonic() + timeout
    attempts = dict.fromkeys(targets, 0)
    pending: dict[socket.socket, Target] = {}
    failure = ""

    def give_up(target: Target, code: int) -> None:
        nonlocal failure
        failure = os.strerror(code) + ("; nothing listens there" if code == errno.ECONNREFUSED else "; check the route")
        attempts.pop(target, None)

    try:
        while attempts and time.monotonic() < deadline:
            target = min(attempts, key=attempts.__getitem__)
            attempts[target] += 1
            try:
                knock(target, attempts[target] - 1)
                time.sleep(_SETTLE)
                pending[_start(target)] = target
            except OSError as error:
                give_up(target, error.errno or 0)
                continue
            if len(pending) > _HANDSHAKES:
                oldest = next(iter(pending))
                del pending[oldest]
                oldest.close()
            _, ready, failed = select.select([], list(pending), list(pending), _RETRY)
            for sock in dict.fromkeys(ready + failed):
                reached, code = pending.pop(sock), sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if not code:
                    sock.setblocking(True)
                    return sock
                sock.close()
                give_up(reached, code)
    finally:
        for sock in pending:
            sock.close()
    where = f"{', '.join(target.address[0] for target in targets)} port {targets[0].address[1]}"
    if attempts:
        raise Error(f"{where} did not open after {sum(attempts.values())} knocks in {timeout:g}s; {hint}")
    raise Error(f"{where}: {failure}")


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


def relay(sock: socket.socket) -> None:
    """Join the connection to standard input and output, until the server closes it."""

    def send() -> None:
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=send, daemon=True).start()
    with open(1, "wb", closefd=False) as output:
        while data := sock.recv(1 << 16):
            output.write(data)
            output.flush()
