"""Who asked for a live entry. The kernel has one time for each entry: that of its longest claim."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..bpf import layouts
from ..parsing.prefixes import BITS, Prefix
from ..rules.model import ALLOW
from .live import Entry, Target

PERMANENT = 2**63 - 1  # SQLite's largest integer.
MAX_TAG = 128


class Claim(NamedTuple):
    listing: int
    tag: str  # Empty without --tag.
    is_kept: bool
    until: int  # On the filters' clock, or PERMANENT.


Claims = dict[Target, list[Claim]]


def parse_tag(text: str) -> str:
    if not 0 < len(text) <= MAX_TAG or not text.isprintable():
        raise ValueError(f"a tag has 1 to {MAX_TAG} printable characters")
    return text


def entry_of(claims: Iterable[Claim]) -> Entry:
    allow_until = deny_until = 0
    for claim in claims:
        until = layouts.FOREVER if claim.until == PERMANENT else claim.until
        if claim.listing == ALLOW:
            allow_until = max(allow_until, until)
        else:
            deny_until = max(deny_until, until)
    return Entry(allow_until, deny_until)


def with_claim(claims: list[Claim], new: Claim) -> list[Claim]:
    """A claim that is made again keeps the later of its two ends, so a short ban never erases a long one."""
    until = max((claim.until for claim in claims if claim[:3] == new[:3]), default=0)
    return claims if until >= new.until else [*(claim for claim in claims if claim[:3] != new[:3]), new]


def pack(target: Target) -> bytes:
    """The stored form. The prefixes inside a prefix sort directly after it."""
    if isinstance(target, Prefix):
        return (target.version << 136 | target.network << 8 | target.length).to_bytes(18, "big")
    return target.to_bytes(18, "big")


def unpack(packed: bytes) -> Target:
    version, number, length = packed[0], int.from_bytes(packed[1:-1], "big"), packed[-1]
    if version == 0:
        return number << 8 | length
    if version not in BITS or length > BITS[version] or number >> BITS[version]:
        raise ValueError("an entry is not a prefix")
    return Prefix(version, number, length)
