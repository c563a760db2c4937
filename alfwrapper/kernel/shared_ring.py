"""A ring buffer that any number of processes can read at once, each of them getting every record."""

from __future__ import annotations

import mmap

from .bpf import Map, Ring

_HEADER = 8
_BUSY = 0x80  # In the last byte of a header's length.


class SharedRing(Ring):
    """For records of one size that are never discarded.

    The kernel knows of one reader, whose position only says which bytes it may reuse. Here the fastest reader moves
    that position, and the others read on behind it, for as long as those bytes have not been reused.
    """

    def __init__(self, ring: Map, record_size: int) -> None:
        super().__init__(ring)
        self._stride = _HEADER + record_size
        self._position = self._consumer[0] = self._producer[0]

    def _overtaken(self) -> int:
        """How many of the unread records are gone. The kernel writes a header before it moves its own position."""
        return max(0, -((self._position + self._size - self._producer[0] - _HEADER) // self._stride))

    def take(self) -> tuple[list[bytes], int]:
        """The new records, and how many more this reader was too slow for."""
        lost = self._overtaken()
        self._position += lost * self._stride
        start, records = mmap.PAGESIZE + self._position % self._size, []
        for at in range(start, start + min(self._producer[0] - self._position, self._size), self._stride):
            if self._pages[at + 3] & _BUSY:
                break
            records.append(self._pages[at + _HEADER : at + self._stride])
        spoilt = min(self._overtaken(), len(records))
        self._position += len(records) * self._stride
        self._consumer[0] = max(self._consumer[0], self._position)
        return records[spoilt:], lost + spoilt
