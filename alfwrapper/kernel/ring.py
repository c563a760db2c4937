"""Reading a BPF ring buffer."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator

from .bpf import Map

_BUSY, _DISCARDED = 1 << 31, 1 << 30


class Ring:
    """One reader at a time. It can be given to select()."""

    def __init__(self, ring: Map) -> None:
        self._map = ring
        self._size = ring.shape.entries
        self._consumer = memoryview(mmap.mmap(ring.fd, mmap.PAGESIZE)).cast("Q")
        # The kernel maps the data twice in a row, so a record that wraps reads straight through.
        self._pages = mmap.mmap(ring.fd, mmap.PAGESIZE + 2 * self._size, access=mmap.ACCESS_READ, offset=mmap.PAGESIZE)
        self._producer = memoryview(self._pages).cast("Q")

    def fileno(self) -> int:
        return self._map.fd

    def read(self) -> Iterator[bytes]:
        end = self._producer[0]
        while self._consumer[0] < end:
            at = mmap.PAGESIZE + self._consumer[0] % self._size
            (header,) = struct.unpack_from("=I", self._pages, at)
            if header & _BUSY:
                return
            length = header & ~_DISCARDED
            if not header & _DISCARDED:
                yield self._pages[at + 8 : at + 8 + length]
            self._consumer[0] += (length + 15) // 8 * 8
