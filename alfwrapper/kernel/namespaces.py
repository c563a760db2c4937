"""Network namespaces."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .bpf import Descriptor
from .libc import syscall

_OWN = "/proc/thread-self/ns/net"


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
