"""The one way to take turns. A lock ends with its process, and its file is empty, so a full disk is no obstacle."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..errors import Error, say
from . import shipped, storage

_SILENT_WAIT = 2  # Seconds.


def _take_within(fd: int, seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause := min(2 * pause, 0.02))


@contextmanager
def on(fd: int, holder: str = "") -> Iterator[None]:
    """Lock an open file. If the wait is long, say that it is for `holder`."""
    if not _take_within(fd, _SILENT_WAIT):
        if holder:
            say(f"waiting for {holder} to finish")
        fcntl.flock(fd, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextmanager
def held(name: str, holder: str = "", patience: float | None = None) -> Iterator[None]:
    """This user's lock of that name.

    With `patience`, a process that can make no file locks our package's folder instead. Any user can hold that
    lock, so after so many seconds the process goes on without it.
    """
    with ExitStack() as stack:
        try:
            stack.callback(os.close, fd := storage.open_private(storage.runtime_path(f"{name}.lock"), os.O_RDONLY))
        except Error:
            if patience is None:
                raise
            with suppress(OSError):
                stack.callback(os.close, fd := os.open(shipped.PACKAGE, os.O_RDONLY))
                _take_within(fd, patience)
        else:
            stack.enter_context(on(fd, holder))
        yield
