"""Addresses and prefixes as integers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import Callable, NamedTuple

from . import values

BITS = {4: 32, 6: 128}
FAMILY = {4: AF_INET, 6: AF_INET6}
MAX_ENTRIES = 5_000_000
MAPPED = 0xFFFF  # The upper 96 bits of ::ffff:a.b.c.d.
_SHORTEST_SUBNET = {4: 8, 6: 16}  # Nobody writes a host's own subnet with a shorter length.

NAMED = {
    "any": "0.0.0.0/0 ::/0",
    "localhost": "127.0.0.0/8 ::1",
    "link-local": "169.254.0.0/16 fe80::/64",
    "multicast": "224.0.0.0/4 ff00::/8",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7",
}


class Prefix(NamedTuple):
    """A network with no host bits set. A single address has the full length."""

    version: int
    network: int
    length: int

    @property
    def last(self) -> int:
        return self.network | (1 << BITS[self.version] - self.length) - 1

    @property
    def code(self) -> int:
        """The form that long lists are kept in. It sorts a prefix before those inside it."""
        return self.network << 8 | self.length

    @property
    def packed(self) -> bytes:
        return self.network.to_bytes(BITS[self.version] // 8, "big")

    def covers(self, other: Prefix) -> bool:
        return self.version == other.version and self.network <= other.network and other.last <= self.last

    def widened(self, length: int) -> Prefix:
        host_bits = BITS[self.version] - length
        return Prefix(self.version, self.network >> host_bits << host_bits, length)

    def codes_around(self) -> set[int]:
        """Its own code, and that of every prefix that covers it."""
        return {self.widened(length).code for length in range(self.length + 1)}

    def __str__(self) -> str:
        text = inet_ntop(FAMILY[self.version], self.packed)
        return text if self.length == BITS[self.version] else f"{text}/{self.length}"


def _unmapped(prefix: Prefix) -> Prefix:
    if prefix.version == 6 and prefix.length >= 96 and prefix.network >> 32 == MAPPED:
        return Prefix(4, prefix.network & 0xFFFFFFFF, prefix.length - 96)
    return prefix


def from_code(version: int, code: int) -> Prefix:
    return Prefix(version, code >> 8, code & 0xFF)


def codes_of(found: list[Prefix]) -> dict[int, list[int]]:
    return {version: [each.code for each in found if each.version == version] for version in BITS}


def from_packed(packed: bytes) -> Prefix:
    return _unmapped(Prefix(4 if len(packed) == 4 else 6, int.from_bytes(packed, "big"), len(packed) * 8))


def parse_prefix(text: str) -> tuple[Prefix, bool]:
    """Read ADDRESS or ADDRESS/LENGTH. Also say whether host bits had to be masked."""
    address, slash, digits = text.partition("/")
    version = 6 if ":" in address else 4
    try:
        number = int.from_bytes(inet_pton(FAMILY[version], address), "big")
    except (OSError, ValueError):
        raise ValueError("not an IP address or prefix; write it like 192.0.2.0/24 or 2001:db8::/32") from None
    length = BITS[version]
    if slash:
        if not (digits.isascii() and digits.isdigit()):
            raise ValueError("the length after the slash must be a number")
        if len(digits) > 3 or int(digits) > length:
            raise ValueError(f"an IPv{version} prefix is at most {length} bits long")
        length = int(digits)
    if version == 6 and number >> 32 == MAPPED and length < 96:
        raise ValueError("::ffff:a.b.c.d is IPv4 and needs a length of 96 or more; write it as a.b.c.d/LENGTH")
    prefix = Prefix(version, number, length).widened(length)
    return _unmapped(prefix), prefix.network != number


def parse_address(text: str) -> Prefix:
    """Read one address, as sockets and sshd print it: a %zone is dropped."""
    if "/" in text:
        raise ValueError("give one address, not a prefix")
    return parse_prefix(text.partition("%")[0])[0]


def named(word: str) -> list[Prefix]:
    return [parse_prefix(text)[0] for text in NAMED[word].split()]


def cover(version: int, first: int, last: int) -> Iterator[Prefix]:
    """The fewest prefixes that make up a range."""
    bits = BITS[version]
    while first <= last:
        aligned = (first & -first).bit_length() - 1 if first else bits
        host_bits = min(aligned, (last - first + 1).bit_length() - 1)
        yield Prefix(version, first, bits - host_bits)
        first += 1 << host_bits


def _mask_length(text: str) -> int | None:
    """Of a netmask like 255.255.0.0."""
    with suppress(OSError, ValueError):
        hosts = (1 << 32) - int.from_bytes(inet_pton(AF_INET, text), "big")
        if hosts <= 1 << 31 and not hosts & hosts - 1:
            return 33 - hosts.bit_length()
    return None


def _is_wildcard_mask(address: Prefix) -> bool:
    """Like 0.0.255.255."""
    return address.version == 4 and 0 < address.network < 1 << 24 and not address.network & address.network + 1


def _words(text: str) -> list[str]:
    """A range, or an address with its length or netmask, is one word, however it is spaced."""
    text = re.sub(r"[][]", "", " ".join(text.lower().split()))
    text = re.sub(r" ?/ ?", "/", re.sub(r" ?[-\u2010-\u2015] ?", "-", text))
    # 255.255.255.255 is also the broadcast address.
    return values.words(re.sub(r"(?<![\w./-])([0-9.]{7,15}) (?=255\.(?!255\.255\.255))", r"\1/", text))


def _range(word: str) -> list[Prefix]:
    with suppress(ValueError):
        first, last = map(parse_address, word.split("-"))
        if first.version == last.version and first.network <= last.network:
            return list(cover(first.version, first.network, last.network))
    raise ValueError(f"{word} is not a range; write both ends in full, the lower one first, like 192.0.2.1-192.0.2.9")


def _refuse(cause: str) -> None:
    raise ValueError(cause)


def parse_prefixes(text: str, warn: Callable[[str], None], doubt: Callable[[str], None] = _refuse) -> list[Prefix]:
    """Addresses, prefixes, ranges and named groups. `doubt` is told of a prefix that is probably cut short."""
    found = []
    for word in _words(text):
        if word in NAMED:
            found += named(word)
            continue
        if word[:1].isalpha() and ":" not in word:
            raise ValueError(f"{word} is not an address, a prefix or one of: {', '.join(NAMED)}")
        if "-" in word:
            found += _range(word)
            continue
        address, slash, mask = word.partition("/")
        if "." in mask and (":" in address or not _mask_length(mask)):
            raise ValueError(f"{mask} is not a netmask; write a length, as in 10.0.0.0/8")
        prefix, masked = parse_prefix(f"{address}/{_mask_length(mask)}" if "." in mask else word)
        if found and not slash and (_is_wildcard_mask(prefix) or (word.startswith("255.") and _mask_length(word))):
            raise ValueError(f"{word} looks like a netmask; write a length, as in 10.0.0.0/8, or /32 for an address")
        if masked and prefix.length < _SHORTEST_SUBNET[prefix.version]:
            doubt(f"{word} looks cut short, and would stand for {prefix}; complete its length, or write {prefix}")
        elif masked:
            warn(f"{word} has host bits set, and is read as {prefix}")
        found.append(prefix)
    return found
