"""Tokens that the next filter must still refuse.

A filter refuses whatever was stamped before it started. That leaves the tokens
of clients whose clocks run ahead, and this file holds those. All of a user's filters share it.
"""

from __future__ import annotations

import ctypes
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress

from ...bpf import layouts
from ...files import locks
from ...kernel.libc import syscall
from .record import LATER, UNWRITTEN

NAME = "spent-tokens"
_HEADER = b"alfwrapper-spent-1\n"
_SIZE = ctypes.sizeof(layouts.Spent)
_LATEST_MS = 2**42  # In the year 2109. Hardly any eight bytes of a tag are a smaller number.
_RESERVED = 64 << 10
_MAX_SALVAGED = 1 << 20
_KEEP_SIZE = 1


def _time_ms(record: bytes) -> int:
    return int.from_bytes(record[layouts.Spent.time_ms.offset :], "little")


def _ahead(records: Iterable[bytes]) -> list[bytes]:
    earliest = time.time_ns() // 10**6 - 100
    return [record for record in records if earliest <= _time_ms(record) < _LATEST_MS]


def _records(data: bytes, start: int, step: int) -> list[bytes]:
    return [data[at : at + _SIZE] for at in range(start, len(data) - _SIZE + 1, step)]


class Journal:
    def __init__(self, fd: int) -> None:
        """`fd` is open for appending."""
        self._fd = fd
        self._unsaved: list[bytes] = []
        self.was_damaged = self._is_later = False

    def _tidy(self) -> list[bytes]:
        """Returns the file's records that still matter, and leaves it ready for appending."""
        data = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
        self._is_later = bool(re.match(rb"alfwrapper-spent-([2-9]|[1-9][0-9]+)\n", data))
        if self._is_later:
            return []
        records = _records(data, len(_HEADER), _SIZE)
        if not _HEADER.startswith(data[: len(_HEADER)]) or not all(0 < _time_ms(each) < _LATEST_MS for each in records):
            # Bytes may have been lost or added anywhere, so a record is looked for at every offset.
            self.was_damaged = True
            self._unsaved += _ahead(_records(data[-_MAX_SALVAGED:], 0, 1))
            records = []
        kept = _ahead(records)
        # Cutting the file gives up its reserved space, so records that have expired stay for a while.
        length = len(_HEADER) + len(records) * _SIZE if kept or 0 < len(records) * _SIZE < _RESERVED // 2 else 0
        if length != len(data):
            os.ftruncate(self._fd, length)
        return kept

    def read(self) -> list[bytes]:
        """The records that still matter. Call save() next, which completes the repair of a damaged file."""
        with locks.on(self._fd):
            return self._tidy() + self._unsaved

    def save(self, new: Iterable[bytes] = ()) -> int:
        """Returns the trouble, or 0 if all records are on the disk and another would fit. A later call tries again."""
        self._unsaved += new
        with suppress(OSError), locks.on(self._fd):
            self._tidy()
            self._unsaved = _ahead(self._unsaved)
            if self._is_later:
                return LATER
            size = os.fstat(self._fd).st_size
            with suppress(OSError):  # Reserved space keeps the file writable on a full disk.
                syscall("fallocate", self._fd, _KEEP_SIZE, 0, size + _RESERVED)
            if self._unsaved:
                data = b"".join(self._unsaved if size else [_HEADER, *self._unsaved])
                if os.write(self._fd, data) < len(data):
                    return UNWRITTEN
                os.fsync(self._fd)
                self._unsaved = []
            return 0 if self._has_room() else UNWRITTEN
        return LATER if self._is_later else UNWRITTEN

    def _has_room(self) -> bool:
        file, disk = os.fstat(self._fd), os.fstatvfs(self._fd)
        return file.st_blocks * 512 >= file.st_size + len(_HEADER) + _SIZE or disk.f_bavail > 0 or not disk.f_blocks
