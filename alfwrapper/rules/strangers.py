"""Addresses that stand for everyone. Rules can say "everyone" in many ways, so they are judged by what these get."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from ..addresses.prefixes import Prefix, from_code

# They are spread evenly over the public space of each family.
_STRANGERS = {
    4: [Prefix(4, 0x0135_79BD + step * 0x0377_1357, 32) for step in range(64)],
    6: [Prefix(6, (0x2001_3579 + step * 0x7F_1357) << 96 | 0x9BD, 128) for step in range(64)],
}
LONGEST = 8  # Of the prefixes that are looked for in a list, or among live entries.


def are_most(version: int, is_included: Callable[[Prefix], bool]) -> bool:
    return sum(map(is_included, _STRANGERS[version])) > len(_STRANGERS[version]) * 3 // 4


@cache
def _around(stranger: Prefix) -> set[int]:
    return stranger.widened(LONGEST).codes_around()


def covering(codes: dict[int, list[int]]) -> Prefix | None:
    """If a few wide prefixes in a list hold nearly everyone of one family, the widest of them."""
    for version, strangers in _STRANGERS.items():
        wide = set[int]().union(*map(_around, strangers)).intersection(codes[version])
        if wide and are_most(version, lambda stranger: not wide.isdisjoint(_around(stranger))):  # noqa: B023
            return from_code(version, min(wide, key=lambda code: code & 0xFF))
    return None


def in_a_list(prefix: Prefix) -> str:
    return f"{prefix} lets in everyone; remove it, and write the word `any` in the rule itself if that is meant"
