"""The fast path: a block of plain rows, read by loops that run in C.

It never refuses. What it is not sure of, it leaves whole to the reader of single rows.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import add, and_, contains, itemgetter, ne, not_
from socket import inet_pton
from typing import Literal

from alfwrapper.lists.entries import HOST_BITS, AddressList
from alfwrapper.parsing.prefixes import BITS, FAMILY, MAPPED

SPELLING = "0-9a-fA-F:./"
TO_SPACES = str.maketrans(",;|", "   ")
# A country code or a reference such as AS64496.
TAG = r"[A-Z]{2}|[A-Z]{1,9}[0-9]{1,9}"
SCORE = r"[0-9]{1,9}"
# By the text after the slash: the last byte of a code, and the bits of it to keep.
LENGTHS = {
    version: {"": bytes([bits]), **{str(length): bytes([length]) for length in range(bits + 1)}}
    for version, bits in BITS.items()
}
KEEP = {
    version: {text: -1 << BITS[version] - length[0] + 8 | 0xFF for text, length in lengths.items()}
    for version, lengths in LENGTHS.items()
}


def read_block(block: str, line: int, column: str, entries: AddressList) -> bool:
    """Add all of a block's rows, or none. `column` is a pattern for a delimiter and one word to ignore."""
    texts = _first_column(block, column)
    if len(texts) != block.count("\n") + 1:
        return False
    lines: Sequence[int] = range(line, line + len(texts))
    if "" in texts:
        lines, texts = list(compress(lines, texts)), list(filter(None, texts))
    if not entries.has_room(len(texts)):
        return False
    try:
        parts = [(version, where, *_codes(version, own)) for version, own, where in _by_family(texts, lines) if own]
    except (OSError, KeyError, ValueError):
        return False
    for version, where, written, codes in parts:
        if written != codes:
            masked = list(compress(where, map(ne, written, codes)))
            entries.warn(HOST_BITS, masked[0], len(masked))
        entries.extend(version, codes, where)
    return True


def _first_column(block: str, column: str) -> list[str]:
    """A text for each plain row, empty for a blank or a comment. The quickest way is tried first."""
    if re.fullmatch(rf"[{SPELLING}\n]*", block):
        return block.split("\n")
    if column and re.fullmatch(rf"(?:[{SPELLING}]+(?:{column})\n)*", block + "\n"):
        return block.translate(TO_SPACES).split()[::2]
    return re.findall(rf"^(?:([{SPELLING}]+)(?:{column})?|)[ \t]*(?:#.*)?$", block, re.M)


def _by_family(texts: list[str], lines: Sequence[int]) -> list[tuple[int, list[str], Sequence[int]]]:
    joined = "".join(texts)
    if ":" not in joined:
        return [(4, texts, lines)]
    if "." not in joined:
        return [(6, texts, lines)]
    six = list(map(contains, texts, repeat(":")))
    four = list(map(not_, six))
    return [(v, list(compress(texts, own)), list(compress(lines, own))) for v, own in ((4, four), (6, six))]


def _codes(version: int, texts: list[str]) -> tuple[list[int], list[int]]:
    """The codes as written, and with their host bits masked."""
    family, joined = repeat(FAMILY[version]), "\n".join(texts)
    if "/" not in joined:
        packed = map(add, map(inet_pton, family, texts), repeat(LENGTHS[version][""]))
        written = codes = _numbers(packed)
    else:
        if "/\n" in joined or joined.endswith("/"):
            raise ValueError("no length after a slash")
        parts = list(map(str.partition, texts, repeat("/")))
        lengths = list(map(itemgetter(2), parts))
        addresses = map(inet_pton, family, map(itemgetter(0), parts))
        packed = map(add, addresses, map(LENGTHS[version].__getitem__, lengths))
        written = _numbers(packed)
        codes = list(map(and_, written, map(KEEP[version].__getitem__, lengths)))
    if version == 6 and min(written) >> 40 <= MAPPED and any(code >> 40 == MAPPED for code in written):
        raise ValueError("IPv4 in disguise")
    return written, codes


def _numbers(packed: Iterable[bytes]) -> list[int]:
    order: Iterable[Literal["big"]] = repeat("big")
    return list(map(int.from_bytes, packed, order))
