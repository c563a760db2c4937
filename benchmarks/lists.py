"""Seeded address lists, and varied sources inside and outside them."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from alfwrapper.addresses.prefixes import BITS, Prefix, parse_prefix

Item = TypeVar("Item")
_numbers = count()


class Shape(NamedTuple):
    """Where a list's prefixes lie, and the lengths that they are drawn from."""

    within: Prefix
    lengths: tuple[int, ...]


def _shape(within: str, *lengths: int) -> Shape:
    return Shape(parse_prefix(within)[0], lengths)


# Packets come only from these, which the namespaces own.
LOCAL_SUBNETS = _shape("2001:db8::/32", 56, 60, 64, 64)
NEIGHBOUR_PREFIXES = _shape("10.128.0.0/9", 28, 29, 30, 31, 32, 32, 32, 32)
NEIGHBOUR_ADDRESSES = _shape("10.128.0.0/9", 32)
# These are loaded and judged, and never sent from.
WORLD = {4: _shape("0.0.0.0/0", 24, 24, 26, 28, 30, 32, 32, 32), 6: _shape("2000::/3", 32, 40, 48, 48, 48, 56, 64, 128)}
WORLD_ADDRESSES = _shape("128.0.0.0/1", 32)


def host_in(prefix: Prefix, chance: random.Random) -> Prefix:
    bits = BITS[prefix.version]
    return Prefix(prefix.version, prefix.network | chance.getrandbits(bits - prefix.length), bits)


def batch(items: Sequence[Item], number: int, size: int) -> Sequence[Item]:
    """A round's share. It comes round again only after all the others."""
    start = number % max(len(items) // size, 1) * size
    return items[start : start + size]


class Listing:
    """An allow list or a deny list of one family."""

    def __init__(self, prefixes: list[Prefix], within: Prefix, allow: bool, folder: Path) -> None:
        self.prefixes, self.within, self.allow, self._folder = prefixes, within, allow, folder
        self.version = within.version

    @classmethod
    def scattered(cls, shape: Shape, size: int, allow: bool, folder: Path) -> Listing:
        """Prefixes that do not overlap, in no order."""
        chance, (version, network, length) = random.Random(size), shape.within
        bits, widest = BITS[version], min(shape.lengths)
        slots = chance.sample(range(1 << widest - length), size)
        prefixes = [
            Prefix(version, network | slot << bits - widest | chance.getrandbits(own - widest) << bits - own, own)
            for slot, own in zip(slots, chance.choices(shape.lengths, k=size))
        ]
        return cls(prefixes, shape.within, allow, folder)

    @cached_property
    def words(self) -> list[str]:
        return list(map(str, self.prefixes))

    @cached_property
    def lengths(self) -> set[int]:
        return {prefix.length for prefix in self.prefixes}

    @property
    def single_addresses(self) -> bool:
        return self.lengths == {BITS[self.version]}

    @cached_property
    def file(self) -> Path:
        path = self._folder / f"list{next(_numbers)}.txt"
        path.write_text("\n".join(self.words) + "\n")
        return path

    @property
    def flags(self) -> list[tuple[str, str]]:
        return [("AllowFile" if self.allow else "DenyFile", str(self.file))]

    def inside(self, size: int) -> list[Prefix]:
        chance = random.Random(1)
        return [host_in(prefix, chance) for prefix in chance.choices(self.prefixes, k=size)]

    @cached_property
    def _codes(self) -> set[int]:
        return {prefix.code for prefix in self.prefixes}

    def holds(self, address: Prefix) -> bool:
        """Worked out apart from the product's tables, so that it can check them."""
        bits, codes = BITS[self.version], self._codes
        return any(address.network >> bits - own << bits - own + 8 | own in codes for own in self.lengths)

    def outside(self, size: int) -> list[Prefix]:
        chance = random.Random(2)
        found: list[Prefix] = []
        while len(found) < size:
            if not self.holds(address := host_in(self.within, chance)):
                found.append(address)
        return found

    def allowed(self, size: int) -> list[Prefix]:
        return self.inside(size) if self.allow else self.outside(size)

    def denied(self, size: int) -> list[Prefix]:
        return self.outside(size) if self.allow else self.inside(size)
