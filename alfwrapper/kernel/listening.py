"""The sockets that alfwrapper makes, and those that systemd passes."""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Callable, TypeVar

from ..errors import Error
from . import sockets
from .sockets import Endpoint

T = TypeVar("T")
FIRST_FD = 3


def any_address() -> str:
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return "0.0.0.0"
    return "::"


def create(where: Endpoint, together: list[Endpoint]) -> socket.socket:
    """Unbound. [::] takes IPv4 too, unless an IPv4 address has its port."""
    sock = socket.socket(where.family, socket.SOCK_STREAM if where.tcp else socket.SOCK_DGRAM)
    if where.tcp:  # On UDP this would let another socket share the port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if where.family == socket.AF_INET6:
        taken = any((each.tcp, each.port, each.family) == (where.tcp, where.port, socket.AF_INET) for each in together)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, taken)
    return sock


def bind_address(sock: socket.socket, where: Endpoint) -> None:
    host, _, zone = where.host.partition("%")
    scope = (0, int(zone) if zone.isdigit() else socket.if_nametoindex(zone)) if zone else ()
    sock.bind((host.encode(), where.port, *scope))  # As text, the host would load the IDNA codec.


def when_free(bind: Callable[[], T], seconds: float = 1) -> T:
    """Call it again while its address is in use. Our processes hold a program's for a moment after that has ended."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return bind()
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def reserve(created: Sequence[socket.socket], addresses: Sequence[Endpoint]) -> None:
    """Bind the TCP ports, to learn early that one is taken. That does not open them."""
    for sock, where in zip(created, addresses):
        with _explained(where):
            if where.tcp:
                when_free(partial(bind_address, sock, where))


def open_all(created: Sequence[socket.socket], addresses: Sequence[Endpoint]) -> None:
    for sock, where in zip(created, addresses):
        with _explained(where):
            if where.tcp:
                sock.listen(65535)  # The kernel cuts this to somaxconn.
            else:
                when_free(partial(bind_address, sock, where))


@contextmanager
def _explained(where: Endpoint) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fixes = {
            errno.EADDRINUSE: "stop what holds the port (`ss -lntup`), or pick another",
            errno.EACCES: "a port below 1024 needs root or CAP_NET_BIND_SERVICE",
        }
        fix = fixes.get(error.errno or 0, "pick an address of this machine (`ip address`)")
        raise Error(f"cannot listen on {where}: {error.strerror or error}; {fix}") from None


def passed_count() -> int:
    """How many descriptors systemd has passed to this very process."""
    count = os.environ.get("LISTEN_FDS", "")
    return int(count) if os.environ.get("LISTEN_PID") == str(os.getpid()) and count.isdecimal() else 0


def passed(fds: Iterable[int]) -> list[socket.socket]:
    """Copies of the IP sockets among them. Unix sockets, pipes and files are not ours to judge."""
    found = []
    for fd in fds:
        try:
            sock = sockets.borrow(fd)
        except OSError as error:
            if error.errno != errno.ENOTSOCK:
                raise Error(f"LISTEN_FDS promises descriptor {fd}, which is not open; check what starts this") from None
            continue
        if sockets.is_ip(sock):
            found.append(sock)
        else:
            sock.close()
    return found
