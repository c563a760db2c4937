"""The name of a new filter."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, count

from ..errors import Error
from . import running
from .targets.base import Job

_PATIENCE = 1  # Seconds, for a lock whose holder cannot be identified.


def _await_holder(address: str) -> bool:
    """Wait until a process of this user lets go of a lock. False, at once, if no such process has it."""
    with socket.socket(socket.AF_UNIX) as waiter:
        waiter.setblocking(False)
        if waiter.connect_ex(address):
            return False
        _, uid, _ = struct.unpack("=iII", waiter.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != os.geteuid():
            return False
        waiter.setblocking(True)
        with suppress(ConnectionResetError):
            waiter.recv(1)
        return True


def _lock(name: str) -> socket.socket:
    """The lock is an abstract socket: like a name it belongs to a network namespace, and it needs no writable folder.

    Anyone can bind such an address, so another user's socket is not waited for, and the start goes on unlocked.
    """
    lock, address = socket.socket(socket.AF_UNIX), f"\0alfwrapper/{os.geteuid()}/{name}"
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError):
            lock.bind(address)
            lock.listen(socket.SOMAXCONN)
            break
        if _await_holder(address):
            deadline = time.monotonic() + _PATIENCE
        else:
            time.sleep(0.01)  # The holder may be between bind() and listen().
    return lock


@contextmanager
def free_name(job: Job, number: int) -> Iterator[str]:
    """No other start gets the name while the block runs, so put the filter to work inside it.

    `number` tells the filter from another one with the same default name: a port, for example.
    """
    stem = f"{job.name[:44]}-{number}"
    for name in chain((job.name, stem), (f"{stem}-{n}" for n in count(2))):
        with closing(_lock(name)):
            if not any(running.own(name)):
                yield name
                return
        if job.name_is_chosen:
            raise Error(f"--name {job.name}: a running filter has this name; pick another")
