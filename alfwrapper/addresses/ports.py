"""Sets of ports. A slot is a port with its protocol: a TCP port's number, or a UDP port's number plus 65536."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from . import values

UDP = 65536
SLOTS = 2 * UDP


def describe(slot: int) -> str:
    return f"{slot % UDP}:{'udp' if slot >= UDP else 'tcp'}"


class Ports(NamedTuple):
    spans: tuple[tuple[int, int], ...]  # The first slot, and the one after the last. They are sorted and apart.

    @classmethod
    def of(cls, ranges: Iterable[range]) -> Ports:
        spans: list[tuple[int, int]] = []
        for start, stop in sorted((each.start, each.stop) for each in ranges):
            if spans and start <= spans[-1][1]:
                earlier = spans.pop()
                start, stop = earlier[0], max(stop, earlier[1])
            spans.append((start, stop))
        return cls(tuple(spans))

    @classmethod
    def parse(cls, text: str) -> Ports:
        """Like `80 443:tcp 6000-6063`. A port with no protocol means both."""
        return cls.of(slots for word in values.words(text) for slots in values.port_range(word))

    def covers(self, slot: int) -> bool:
        return any(start <= slot < stop for start, stop in self.spans)

    def overlaps(self, other: Ports) -> bool:
        return any(start < end and first < stop for start, stop in self.spans for first, end in other.spans)

    def mark(self, slots: bytearray, value: int) -> None:
        """Write a value into a table that has a byte for each slot."""
        for start, stop in self.spans:
            slots[start:stop] = bytes([value]) * (stop - start)

    def __str__(self) -> str:
        """The same ports always give the same text."""
        protocols: dict[tuple[int, int], list[str]] = {}
        for start, stop in self.spans:
            protocols.setdefault((start % UDP, (stop - 1) % UDP), []).append("udp" if start >= UDP else "tcp")
        return " ".join(
            (str(first) if first == last else f"{first}-{last}") + (f":{names[0]}" if len(names) == 1 else "")
            for (first, last), names in sorted(protocols.items())
        )


def representatives(groups: Iterable[Ports]) -> set[int]:
    """A slot for each way in which these groups can overlap, and for what lies outside them."""
    return {1, UDP + 1, *(edge for group in groups for span in group.spans for edge in span if edge % UDP)}
