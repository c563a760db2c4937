"""Other processes: their lineage, their listeners and their network namespace, and one that outlives ours."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Callable

from ..errors import Error
from . import clock, diag, sockets
from .bpf import Descriptor
from .libc import syscall

TRACE_FIX = "run this as root with CAP_SYS_PTRACE, under kernel.yama.ptrace_scope 2 or less"
_OWN = "/proc/thread-self/ns/net"


def _stat(pid: int, field: int) -> int:
    """Fields are numbered as in proc(5). It gives 0 if the process has ended, or /proc hides it."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[field - 3])
    return 0


def birth(pid: int) -> int:
    """In clock ticks since the host booted, or 0 if unknown."""
    ticks = _stat(pid, 22)
    return ticks and ticks - clock.boot_offset() * os.sysconf("SC_CLK_TCK") // 10**9


def lineage(pid: int) -> list[int]:
    """A process, its parent, and so on up."""
    found = []
    while pid and pid not in found:
        found.append(pid)
        pid = _stat(pid, 4)
    return found


def _held_sockets() -> Iterator[tuple[int, int, int]]:
    """The inode of each socket that a process holds, with that process and its descriptor."""
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(OSError):
            yield from ((inode, pid, fd) for inode, fd in sockets.open_in(pid).items())


def socket_inodes() -> set[int]:
    return {inode for inode, _, _ in _held_sockets()}


def holding_tun(name: str) -> list[int]:
    """The processes behind a tun or tap interface, such as a VPN's."""
    from glob import glob

    found = []
    for path in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.readlink(path) == "/dev/net/tun":
                with open(path.replace("/fd/", "/fdinfo/"), errors="replace") as file:
                    found += [int(path.split("/")[2])] if f"iff:\t{name}\n" in file else []
    return found


def listeners(pid: int, port: int) -> list[socket.socket]:
    """Its own and its children's, and every socket that shares an address with those."""
    try:
        sockets.open_in(pid)
    except FileNotFoundError:
        raise Error(f"--pid {pid}: no such process; `ss -lntup` shows who listens") from None
    except PermissionError:
        raise Error(f"--pid {pid}: not permitted; {TRACE_FIX}") from None
    on_port = {entry.inode: entry for entry in diag.listeners(port=port)}
    holders: dict[int, tuple[int, int]] = {}
    addresses = set()
    for inode, other, fd in _held_sockets():
        if entry := on_port.get(inode):
            holders[inode] = (other, fd)
            if pid in lineage(other):
                addresses.add(entry.endpoint)
    if not addresses:
        raise Error(f"process {pid} has no listener on port {port} in this network namespace; see `ss -lntup`")
    taken = []
    for inode, entry in on_port.items():
        if entry.endpoint in addresses:
            try:
                taken.append(sockets.take(*holders[inode]))
            except (KeyError, OSError):
                raise Error(f"a socket on port {port} is out of reach, so none was filtered; {TRACE_FIX}") from None
            if os.fstat(taken[-1].fileno()).st_ino != inode:
                raise Error(f"process {pid} is changing its sockets; try again")
    return taken


def network_of(pid: int) -> AbstractContextManager[None]:
    """Inside the block, this thread is in that process's network namespace. It stays for 0, or if that has ended."""
    try:
        return network_at(f"/proc/{pid}/ns/net" if pid else _OWN)
    except FileNotFoundError:
        return network_at(_OWN)


def network_at(path: str) -> AbstractContextManager[None]:
    return _entered(Descriptor(os.open(path, os.O_RDONLY)))


@contextmanager
def _entered(theirs: Descriptor) -> Iterator[None]:
    home = Descriptor(os.open(_OWN, os.O_RDONLY))
    if os.path.sameopenfile(home.fd, theirs.fd):
        yield
        return
    syscall("setns", theirs.fd, 0)
    try:
        yield
    finally:
        syscall("setns", home.fd, 0)


@contextmanager
def if_killed(finish: Callable[[], None]) -> Iterator[None]:
    """If this process dies in the block, a child calls `finish`. It has our descriptors, and so it keeps our locks."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if not (child := os.fork()):
            try:
                ours.close()
                if not theirs.recv(1):
                    finish()
            finally:
                os._exit(0)
        try:
            os.setpgid(child, child)  # A shell and timeout(1) kill a whole process group.
            yield
        finally:
            ours.send(b"\0")
            with suppress(ChildProcessError):  # A program that uses the library may reap all children by itself.
                os.waitpid(child, 0)
