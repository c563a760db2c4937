"""Prefixes flattened into sorted ranges that cover every address."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from ..addresses.ports import SLOTS
from ..addresses.prefixes import BITS, from_code
from ..errors import Error
from .model import EVERYONE, TRUST, Addresses, Policy

# A range's tag is its listing in the top two bits, and the number of the rule that decides it.
LATER_RULE = 62  # With 63, a trusted range's tag would be that of a crowded bucket.
_MAX_PORT_GROUPS = 256  # The table has a byte for each slot.


class Ranges(NamedTuple):
    version: int
    starts: bytes | bytearray  # Little-endian, the first being 0.
    tags: bytes | bytearray

    def start(self, number: int) -> int:
        size = BITS[self.version] // 8
        if number == len(self.tags):
            return 1 << BITS[self.version]
        return int.from_bytes(self.starts[number * size : (number + 1) * size], "little")

    def find(self, address: int) -> int:
        """The tag of the range that holds an address."""
        return self.tags[bisect_right(_Starts(self), address) - 1]

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """First address, last address and listing."""
        for number, tag in enumerate(self.tags):
            yield self.start(number), self.start(number + 1) - 1, tag >> 6


class _Starts:
    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges

    def __len__(self) -> int:
        return len(self._ranges.tags)

    def __getitem__(self, number: int) -> int:
        return self._ranges.start(number)


class Blocks:
    """The outermost prefixes that the rules of one listing have, other than /0."""

    def __init__(self, addresses: list[Addresses], listing: int, version: int) -> None:
        self._codes: list[int] = []
        self._ends: list[tuple[int, str]] = []
        listed = ((code, each.rule) for each in addresses if each.listing == listing for code in each.codes[version])
        for code, rule in sorted(listed):
            if code != EVERYONE and not self.around(code):
                self._codes.append(code)
                self._ends.append((from_code(version, code).last, rule))

    def __bool__(self) -> bool:
        return bool(self._codes)

    def around(self, code: int) -> str:
        """The rule of the block that holds a prefix, if one does."""
        at = bisect_right(self._codes, code) - 1
        return self._ends[at][1] if at >= 0 and code >> 8 <= self._ends[at][0] else ""


def flatten(addresses: list[Addresses], version: int) -> Ranges:
    """The longest prefix decides. Of equal ones a Deny sorts last, and so lies on top. Nothing lies on Trust."""
    bits = BITS[version]
    entries = []
    for number, entry in enumerate(addresses):
        tag = entry.listing << 6 | min(number, LATER_RULE)
        entries += [code << 8 | tag for code in entry.codes[version]]
    entries.sort()
    entries.append(1 << bits << 16)  # Past every address: it closes whatever is open.

    starts, tags = bytearray(), bytearray()
    size, sizes = bits // 8, [1 << bits - length for length in range(bits + 1)]
    around: list[tuple[int, int]] = []
    done, end, tag, written, trusted = 0, (1 << bits) + 1, 0, -1, TRUST << 6
    # This runs five million times, so it calls nothing that it can spell out.
    for packed in entries:
        first = packed >> 16
        while True:
            stop = end if end < first else first
            if done < stop:
                if tag != written:
                    starts += done.to_bytes(size, "little")
                    tags.append(tag)
                    written = tag
                done = stop
            if end > first:
                break
            end, tag = around.pop()
        around.append((end, tag))
        low = packed & 0xFFFF
        end = first + sizes[low >> 8]
        if tag < trusted:
            tag = low & 0xFF
    return Ranges(version, starts, tags)


def of(section: Policy) -> dict[int, Ranges]:
    """Its incoming rules, by IP version. They are flattened once."""
    if not section.flattened:
        section.flattened = {version: flatten(section.addresses, version) for version in BITS}
    return section.flattened


def port_groups(outgoing: list[Addresses]) -> dict[tuple[bool, ...], list[range]]:
    """The slots for which the same outgoing rules hold, by which rules those are."""
    spans = (span for each in outgoing if each.ports for span in each.ports.spans)
    edges = sorted({0, SLOTS, *(edge for span in spans for edge in span)})
    groups: dict[tuple[bool, ...], list[range]] = {}
    for start, stop in zip(edges, edges[1:]):
        holds = tuple(not each.ports or each.ports.covers(start) for each in outgoing)
        groups.setdefault(holds, []).append(range(start, stop))
        if len(groups) > _MAX_PORT_GROUPS:
            rule = next((each for each, kept in zip(outgoing, holds) if kept and each.ports), outgoing[-1]).rule
            cause = f"the outgoing rules treat over {_MAX_PORT_GROUPS} groups of ports differently"
            raise Error(f"{rule}: {cause}; let more rules share ports")
    return groups
