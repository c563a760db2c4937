"""Network namespaces."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .bpf import Descriptor
from .libc import syscall

_OWN = "/proc/thread-self/ns/net"


@contextmanager
def network_of(pid: int) -> Iterator[None]:
    """Inside the block, this thread is in that process's network namespace. It stays for 0, or if that has ended."""
    try:
        theirs = Descriptor(os.open(f"/proc/{pid}/ns/net" if pid else _OWN, os.O_RDONLY))
    except FileNotFoundError:
        theirs = Descriptor(os.open(_OWN, os.O_RDONLY))
    home = Descriptor(os.open(_OWN, os.O_RDONLY))
    if os.path.sameopenfile(home.fd, theirs.fd):
        yield
        return
    syscall("setns", theirs.fd, 0)
    try:
        yield
    finally:
        syscall("setns", home.fd, 0)
