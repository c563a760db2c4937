"""Tells a list that changed from one that broke."""

from __future__ import annotations

from ..lists import AddressList
from ..prefixes import Prefix

# All of IPv4, and the part of IPv6 that public addresses come from.
_INTERNET = (Prefix(4, 0, 0), Prefix(6, 0x2000 << 112, 3))


def _covers_half(entries: AddressList, space: Prefix) -> bool:
    bits = 32 if space.version == 4 else 128
    covered, position, space_end = 0, space.network, space.last + 1
    for code in sorted(entries.codes[space.version]):
        start = code >> 8
        end = min(start + (1 << bits - (code & 0xFF)), space_end)
        if end > max(start, position):
            covered += end - max(start, position)
            position = end
    return 2 * covered >= space_end - space.network


def is_much_smaller(new: AddressList, old: AddressList) -> bool:
    return 2 * len(new) < len(old)


def newly_covered_version(new: AddressList, old: AddressList) -> int | None:
    """The IP version of which the new list covers half or more, when the old one did not.

    Such a list opens the port to everyone in Allow= or Trust=, and closes it to everyone in Deny=.
    """
    return next(
        (space.version for space in _INTERNET if _covers_half(new, space) and not _covers_half(old, space)), None
    )
