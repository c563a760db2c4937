"""Tokens that the next filter must still refuse.

A filter refuses whatever was stamped before it started. That leaves the tokens
of clients whose clocks run ahead, and this file holds those.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import time
from collections.abc import Iterable

from ..bpf import layouts
from ..errors import Error

NAME = "spent-tokens"
_HEADER = b"alfwrapper-spent-1\n"


def _ahead(records: Iterable[bytes]) -> list[bytes]:
    now = time.time_ns() // 10**6
    return [record for record in records if layouts.Spent.from_buffer_copy(record).time_ms >= now - 100]


def update(fd: int, new: Iterable[bytes] = ()) -> list[bytes]:
    """Add records, and give all that still matter. The file only grows or is emptied, so a crash loses none."""
    fcntl.flock(fd, fcntl.LOCK_EX)
    try:
        data, size = os.pread(fd, os.fstat(fd).st_size, 0), ctypes.sizeof(layouts.Spent)
        if data and not data.startswith(_HEADER):
            raise Error(
                f"{os.readlink(f'/proc/self/fd/{fd}')}: unknown format; wait for KnockSkew= to pass, then delete it"
            )
        whole = range(len(_HEADER), len(data) - size + 1, size)
        kept, new = _ahead(data[at : at + size] for at in whole), _ahead(new)
        os.ftruncate(fd, whole[-1] + size if kept else 0)
        if new:
            os.write(fd, b"".join(new if kept else [_HEADER, *new]))
            os.fsync(fd)
        return kept + new
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)
