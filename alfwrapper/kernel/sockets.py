"""Socket addresses and options."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import time
from contextlib import suppress
from typing import NamedTuple

from .bpf import Descriptor
from .libc import buffer, syscall

SO_ATTACH_FILTER, SO_LOCK_FILTER, SO_ATTACH_BPF = 26, 44, 50
_SO_MEMINFO, _SO_COOKIE, _SO_NETNS_COOKIE = 55, 57, 71
_MEMBARRIER_GLOBAL = 1


class Endpoint(NamedTuple):
    tcp: bool
    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def slot(self) -> int:
        """Its port and protocol, as addresses.ports numbers them."""
        return self.port if self.tcp else 65536 + self.port

    @property
    def packed(self) -> bytes:
        return socket.inet_pton(self.family, self.host.partition("%")[0])

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'tcp' if self.tcp else 'udp'}:{host}:{self.port}"


def borrow(fd: int) -> socket.socket:
    """A copy of a descriptor, with its blocking mode, which all holders share, left as it is."""
    copy = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 0)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def is_ip(sock: socket.socket) -> bool:
    return sock.family in (socket.AF_INET, socket.AF_INET6)


def is_tcp(sock: socket.socket) -> bool:
    return sock.type == socket.SOCK_STREAM


def is_plain(sock: socket.socket) -> bool:
    """TCP or UDP, as opposed to MPTCP, SCTP, UDP-Lite or raw."""
    kind = (sock.type, sock.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL))
    return is_ip(sock) and kind in ((socket.SOCK_STREAM, socket.IPPROTO_TCP), (socket.SOCK_DGRAM, socket.IPPROTO_UDP))


def is_connection(sock: socket.socket) -> bool:
    return is_tcp(sock) and not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)


def was_connected(sock: socket.socket) -> bool:
    """Unlike a TCP socket that is yet to listen, a connection has counted segments, also after its peer reset it."""
    return any(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 144)[136:])  # tcpi_segs_out and tcpi_segs_in


def with_scope(host: str, ifindex: int) -> str:
    """A link-local address means nothing without its interface."""
    if not ifindex:
        return host
    try:
        return f"{host}%{socket.if_indextoname(ifindex)}"
    except OSError:
        return f"{host}%{ifindex}"


def endpoint(sock: socket.socket) -> Endpoint:
    host, port, *ipv6 = sock.getsockname()
    return Endpoint(is_tcp(sock), with_scope(host, ipv6[1] if ipv6 else 0), port)


def versions(sock: socket.socket) -> tuple[int, ...]:
    """The IP versions that can reach a socket."""
    if sock.family == socket.AF_INET:
        return (4,)
    return (6,) if sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) else (4, 6)


def cookie(sock: socket.socket) -> int:
    """A number that no other socket has had since boot."""
    return int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8), "little")


def is_in_first_namespace() -> bool:
    """That of PID 1. Only root may ask."""
    return os.path.samefile("/proc/1/ns/net", "/proc/thread-self/ns/net")


def namespace(sock: socket.socket | None = None) -> int:
    """A number for a socket's network namespace, or for this thread's, that no other has had since boot."""
    if sock is None:
        with socket.socket(socket.AF_UNIX) as own:
            return namespace(own)
    return int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), "little")


def in_this_namespace(sock: socket.socket) -> bool:
    return namespace(sock) == namespace()


def lock(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, SO_LOCK_FILTER, 1)


def is_locked(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, SO_LOCK_FILTER))


def option_memory(sock: socket.socket) -> int:
    """A filter and TCP-MD5 keys are both charged to it."""
    return int(struct.unpack("=9I", sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36))[6])


def is_filtered(sock: socket.socket) -> bool:
    return is_locked(sock) and option_memory(sock) > 0


def set_mark(sock: socket.socket, mark: int) -> None:
    """Leave a number below 2^31 on a socket, as its linger time, which means nothing while lingering is off."""
    lingers, _ = struct.unpack("=ii", sock.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8))
    if not lingers:
        for on in (1, 0):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("=ii", on, mark))


def mark(sock: socket.socket) -> int:
    return int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8)[4:], "little")


def disconnect(sock: socket.socket) -> None:
    """Reset a TCP connection, and discard what it has received, for everyone who holds the socket."""
    unspecified = buffer(16)
    syscall("connect", sock.fileno(), unspecified, len(unspecified))


def wait_for_packets_in_flight() -> None:
    """Return when every packet that missed a new filter has been queued."""
    try:
        syscall("membarrier", _MEMBARRIER_GLOBAL, 0, 0)
    except OSError:
        time.sleep(0.1)  # nohz_full kernels refuse the call.


def take(pid: int, fd: int) -> socket.socket:
    """A copy of another process's socket."""
    process = Descriptor(os.pidfd_open(pid))
    copy = Descriptor(syscall("pidfd_getfd", process.fd, fd, 0))
    return borrow(copy.fd)


def open_in(pid: int) -> dict[int, int]:
    """A process's socket descriptors, by inode."""
    found = {}
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                found[int(target[8:-1])] = int(name)
    return found
