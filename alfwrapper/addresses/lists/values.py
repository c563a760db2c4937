"""One value of a list: an address, a prefix, a range or a mask."""

from __future__ import annotations

import re
from contextlib import suppress
from socket import inet_pton
from typing import NamedTuple

from ..prefixes import BITS, FAMILY, Prefix, parse_prefix, parse_prefixes
from .entries import Refusal, shown

# Text that holds an address, even a misspelled one. Dates, times and MAC addresses don't match.
ADDRESS_LIKE = re.compile(
    r"\d{1,3}\.\d{1,3}\.\d{1,3}\.\w|\d\.[\w*]{1,6}\.{1,2}[\w*]{1,6}\.{1,2}[\d*x]|\d\.\*"
    r"|(?<![\w.])(?:\d{3}|[4-9]\d)\.\d{1,3}\.\d{1,6}(?![\w.])|\d\.\d{1,3}\.\d{1,3}/\d"
    r"|(?<!\w)[0-9a-f]{0,5}::|(?<![\w:-])[0-9a-f]{4}:\w{1,5}:|(?:[0-9a-f]{1,4}:){6}",
    re.I,
)
MASK_LIKE = re.compile(r"(?:255|0)\.\d+\.\d+\.\d+|ffff:[0-9a-f:]+|0x[f]{2}[0-9a-f]{6}|\(?/\d+\)?", re.I)
DASH = re.compile(r"[-~\u2010-\u2015\u2212]|\.\.")
BRACKETS = re.compile(r"\[([0-9a-fA-F.]*:[0-9a-fA-F:./]*)\](/\d+)?")
# The space in "a - b", "a to b" and "a / 24" does not separate columns.
SPACED_RANGE = re.compile(r"(?<=[0-9a-f:\]]) ?(?:[-~\u2010-\u2015\u2212]|\.\.|(?<= )to(?= )) ?(?=\d|\[?\w{0,4}:)", re.I)
SPACED_SLASH = re.compile(r"(?<=[0-9a-f:\]]) ?/ ?(?=\d)", re.I)
MISTAKES = [
    (r"!.*", "a list cannot hold exceptions; put them in a list of their own, under the opposite rule"),
    (r"[\d.]*\*.*", "wildcards are not read; write a prefix, like 192.0.2.0/24"),
    (r"(?:\d+(?:\.\d+){3}|\[.*\]):\d+", "a rule cannot name a port; remove it"),
    (r"(?=(?:.*\.)?0\d)\d+(?:\.\d+){3}(?:/\d+)?", "a leading zero may mean octal; remove the zeros"),
    (r"[0-9a-f:]+%.*", "a rule cannot name a zone; remove it, and use Interface="),
    (r"(?:\w+://)?[\w.-]+\.[a-z]{2,}\.?(?:[:/].*)?", "host names are not looked up; write the address"),
]


class Value(NamedTuple):
    """The addresses from `first` to `last`."""

    version: int
    first: int
    last: int
    bare: bool = False  # One address without a length, which another column might widen.
    masked: bool = False


def looks_like_address(text: str) -> bool:
    return ("." in text or ":" in text) and bool(ADDRESS_LIKE.search(text))


def is_address(word: str) -> bool:
    """Unlike a host name or URL that has an address in it."""
    return looks_like_address(word) and not re.search(r"://|\.[a-zA-Z]{2,}\.?$", word.rstrip("xX"))


def split_words(text: str) -> list[str]:
    if " " in text:
        text = SPACED_SLASH.sub("/", SPACED_RANGE.sub("-", " ".join(text.split())))
    return [word for word in (word.strip("\"'") for word in re.split(r"[\s,;|]+", text)) if word]


def parse_value(text: str) -> Value:
    text = text.removesuffix(":") if "." in text or "/" in text else text  # As in "192.0.2.7: the office".
    ends = DASH.split(text, maxsplit=1)
    if len(ends) == 1 or not looks_like_address(ends[0]):
        return _single(text)
    if not looks_like_address(ends[1]):
        raise Refusal(f"{shown(text)}: not a whole range; write both ends in full, like 192.0.2.1-192.0.2.9")
    return between(_single(ends[0]), _single(ends[1]))


def between(start: Value, end: Value) -> Value:
    if not (start.bare and end.bare) or start.version != end.version:
        raise Refusal("a range needs two plain addresses of one family; write it like 192.0.2.1-192.0.2.9")
    if start.first > end.first:
        raise Refusal("the range runs backwards; put the lower address first")
    return Value(start.version, start.first, end.first)


def with_length(value: Value, text: str) -> Value:
    """Apply a length or netmask from another column. A prefix or range must agree with it."""
    length = _length(text.strip("(/)").removesuffix(".0") if text.count(".") < 2 else text, value.version)
    whole = _single(f"{Prefix(value.version, value.first, BITS[value.version])}/{length}")
    if not value.bare and whole[:3] != value[:3]:
        raise Refusal(f"{shown(text)} does not fit the prefix or range beside it; correct one, or remove the column")
    return whole._replace(masked=value.masked or whole.masked)


def not_an_address(text: str, otherwise: str = "") -> Refusal:
    cause = next((cause for pattern, cause in MISTAKES if re.fullmatch(pattern, text[:200], re.I)), otherwise)
    return Refusal(f"{shown(text)}: {cause or 'not an IP address or prefix; write it like 192.0.2.0/24'}")


def _single(text: str) -> Value:
    address, slash, length = ("".join(found.groups("")) if (found := BRACKETS.fullmatch(text)) else text).partition("/")
    try:
        is_netmask = "." in length and ":" not in address
        plain = f"{address}{slash}{_length(length, 4) if is_netmask else length}"
        prefix, masked = parse_prefix(plain)
        if masked:
            parse_prefixes(plain, lambda _warning: None)  # It refuses a length that looks cut short.
    except ValueError as error:
        raise not_an_address(text, str(error)) from None
    return Value(prefix.version, prefix.network, prefix.last, not slash, masked)


def _length(text: str, version: int) -> int:
    bits, cause = BITS[version], f"is not a netmask or a length of at most {BITS[version]}"
    if re.fullmatch(r"[0-9]{1,3}", text) and int(text) <= bits:
        return int(text)
    with suppress(OSError, ValueError):
        hosts = (1 << bits) - int.from_bytes(inet_pton(FAMILY[version], text), "big")
        # 0.0.0.0 is everything as a netmask, and one address as a wildcard mask.
        cause = "may be a wildcard mask, which is not read" if hosts > 1 << bits - 1 else "is not a contiguous netmask"
        if hosts.bit_length() <= bits and hosts & hosts - 1 == 0:
            return bits + 1 - hosts.bit_length()
    raise Refusal(f"{shown(text)} {cause}; write a prefix, like 192.0.2.0/24")
