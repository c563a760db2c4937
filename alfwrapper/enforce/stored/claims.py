"""Who asked for a live entry. The kernel has one time for each entry: that of its longest claim."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple, Union

from ...addresses.prefixes import BITS, Prefix
from ...bpf import layouts
from ...errors import Error
from ...rules.model import ALLOW, DENY
from ..live import Entry, Subject, describe

PERMANENT = 2**63 - 1  # SQLite's largest integer.
MAX_TAG = 128
_IPV6 = re.compile("[0-9a-f]*(:[0-9a-f]*){2,7}")


class Claim(NamedTuple):
    listing: int
    tag: str  # Empty without --tag.
    is_kept: bool
    until: int  # On the filters' clock, or PERMANENT.


Claims = dict[Subject, list[Claim]]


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


class Add(NamedTuple):
    claim: Claim

    def apply(self, subject: Subject, claims: list[Claim]) -> list[Claim]:
        """A claim that is made again keeps the later of its two ends, so a short ban never erases a long one."""
        new = self.claim
        if new.listing == ALLOW and any(claim.listing == DENY for claim in claims):
            raise Error(f"{describe(subject)} has a live deny, and on a tie Deny wins; `forget` it first")
        if any(claim[:3] == new[:3] and claim.until >= new.until for claim in claims):
            return claims
        return [*(claim for claim in claims if claim[:3] != new[:3]), new]


class Release(NamedTuple):
    tag: str = ""
    only_timed_denies: bool = False

    @property
    def is_total(self) -> bool:
        return not (self.tag or self.only_timed_denies)

    def _releases(self, claim: Claim) -> bool:
        if self.only_timed_denies and (claim.listing != DENY or claim.until == PERMANENT):
            return False
        # The fail2ban action bans a network under "TAG for ADDRESS", once for each client in it.
        tag, _, client = claim.tag.rpartition(" for ")
        return self.is_total or claim.tag == self.tag or bool(tag and tag == self.tag and _IPV6.fullmatch(client))

    def apply(self, subject: Subject, claims: list[Claim]) -> list[Claim]:
        return [claim for claim in claims if not self._releases(claim)]


Edit = Union[Add, Release]


def pack(subject: Subject) -> bytes:
    """The stored form. The prefixes inside a prefix sort directly after it."""
    if isinstance(subject, Prefix):
        return (subject.version << 136 | subject.network << 8 | subject.length).to_bytes(18, "big")
    return subject.to_bytes(18, "big")


def unpack(packed: bytes) -> Subject:
    version, number, length = packed[0], int.from_bytes(packed[1:-1], "big"), packed[-1]
    if version == 0:
        return number << 8 | length
    if version not in BITS or length > BITS[version] or number >> BITS[version]:
        raise ValueError("an entry is not a prefix")
    return Prefix(version, number, length)
