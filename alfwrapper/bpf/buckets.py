"""One family's ranges, laid out for filters/stock/buckets.h, which describes the layout."""

from __future__ import annotations

import mmap
from bisect import bisect_left
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

from ..addresses.prefixes import BITS
from ..rules.model import DENY
from ..rules.ranges import Ranges
from .layouts import CROWDED, SLOTS, Spill

SLOT_SIZE = {4: 4, 6: 8}
_RANGES_EACH = 9  # At most, on average. With more, too many buckets would be crowded.
_MOST_BYTES = 64 << 20


class Buckets(NamedTuple):
    base: int
    shift: int
    inner: int  # How many lie between the two outer ones.
    slots: bytearray
    spills: bytearray


def _span(tops: Sequence[int], size: int) -> tuple[int, int, int]:
    """Base, shift and the number of inner buckets."""
    count = len(tops)
    # A few far-off prefixes, such as ::1, share the outer buckets rather than stretch them all.
    low, high = tops[min(1 + count // 64, count - 1)], tops[count - 1 - count // 64]
    margin = (high - low) // 16
    low, high = max(tops[min(1, count - 1)], low - margin), min(tops[-1], high + margin)
    wanted = min(count // _RANGES_EACH + 1, _MOST_BYTES // (2 * SLOTS * size))  # Up to twice as many are made.
    shift = min(max(((high - low) // wanted).bit_length() - 1, 0), 8 * size - 8)
    return low >> shift, shift, (high >> shift) - (low >> shift) + 1


def _slots(ranges: Ranges) -> bytearray:
    size, width = SLOT_SIZE[ranges.version], BITS[ranges.version] // 8
    slots = bytearray(size * len(ranges.tags))
    slots[::size] = ranges.tags
    for byte in range(size - 1):
        slots[byte + 1 :: size] = ranges.starts[width - size + byte :: width]
    return slots


def build(ranges: Ranges) -> Buckets:
    size, width = SLOT_SIZE[ranges.version], BITS[ranges.version] // 8
    words = memoryview(ranges.starts).cast("I" if size == 4 else "Q")
    tops, lows = (words, words[:0]) if size == 4 else (words[1::2], words[::2])
    base, shift, inner = _span(tops, size)
    edges = range(base << shift, base + inner + 1 << shift, 1 << shift)
    ends = [*map(bisect_left, repeat(tops), edges, repeat(1)), len(tops)]

    every, slots, spills, first = _slots(ranges), bytearray(), bytearray(), 0
    for number, end in enumerate(ends):
        count = end - first
        crowded = count > (SLOTS if 0 < number <= inner else 1)
        own = every[first * size : (first + 1 if crowded else end) * size]
        own += own[-size:] * (SLOTS - len(own) // size)
        if crowded or (lows and any(lows[first + 1 : end])):
            head = len(spills) // width << 8 | (CROWDED if crowded else own[0])
            own[:8] = bytes(Spill(first_and_tag=head, count=count))
            spills += ranges.starts[first * width : end * width]
            spills += ranges.tags[first:end] + bytes(-count % width)
        elif lows:
            own[4:8] = bytes(4)
        slots += own
        first = end - 1
    return Buckets(base, shift, inner, slots, spills)


def find(table: bytes | mmap.mmap, fields: Any, version: int, address: int) -> int:
    """The tag that the filter finds for an address. The table may be another user's, and hold anything."""
    size, width = SLOT_SIZE[version], BITS[version] // 8
    top = address >> 8 * (width - size)
    at: int = fields.buckets_at + min(max((top >> fields.shift) - fields.base + 1, 0), fields.inner + 1) * SLOTS * size
    bucket = table[at : at + SLOTS * size].ljust(SLOTS * size, b"\0")
    spill = Spill.from_buffer_copy(bucket)
    head, count = spill.first_and_tag, spill.count
    if bucket[0] == CROWDED or (version == 6 and count):
        starts_at = fields.spills_at + (head >> 8) * width
        tags_at = starts_at + count * width
        starts, tags = table[starts_at:tags_at], table[tags_at : tags_at + count]
        return Ranges(version, starts, tags).find(address) if tags else DENY << 6
    slots = memoryview(bucket).cast("I" if size == 4 else "Q")
    key = top & (1 << 8 * size - 8) - 1
    return slots[sum(slot >> 8 <= key for slot in slots[1:])] & 0xFF
