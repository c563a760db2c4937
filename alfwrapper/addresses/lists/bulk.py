"""The fast path: many records at once, a column at a time, in loops that run in C.

It reads a table only if Records.read() would give the same result, and otherwise leaves the whole table to that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import add, and_, contains, gt, itemgetter, ne, not_
from socket import inet_pton

from ..prefixes import BITS, FAMILY, MAPPED
from .entries import HOST_BITS, Refusal
from .records import BREAKS, NUMBER, SETTLED, Records, is_length, may_widen
from .values import MASK_LIKE, looks_like_address, parse_value
from .words import EXPIRY, Cell, Marks, mark_of

Column = Sequence[str]
Part = tuple[int, list[int], Sequence[int], list[int]]  # The IP version, codes, their lines, and lines with host bits.
# By the text after the slash: the last byte of a code, and the bits of the code to keep.
LENGTHS = {v: {"": bytes([bits]), **{str(n): bytes([n]) for n in range(bits + 1)}} for v, bits in BITS.items()}
KEEP = {v: {text: -1 << BITS[v] - n[0] + 8 | 0xFF for text, n in LENGTHS[v].items()} for v in BITS}
# In a note, no check but that of a date tells these digits apart. So numbers and times have few values to check.
SAME_DIGITS = str.maketrans("0123456789", "2222999999")


def read_table(
    records: Records, heads: list[Cell], columns: Sequence[Column], lines: Sequence[int], marks: Marks, comments: Column
) -> bool:
    """Add all the rows, or none. `heads` has each column's name and role."""
    cells = [head._replace(text=column[0]) for head, column in zip(heads, columns)]
    used = [i for i, cell in enumerate(cells) if is_length(cell) or looks_like_address(cell.text)]
    roles = " ".join("length" if is_length(cells[i]) else cells[i].role for i in used)
    joiner = {"start end": "-", "address length": "/", "address": "", "unknown": ""}.get(roles)
    if joiner is None or (roles == "unknown" and any(head.role in ("address", "start") for head in heads)):
        return False
    texts = list(map(joiner.join, zip(*(columns[i] for i in used)))) if joiner else columns[used[0]]
    ignored = [(head, column) for i, (head, column) in enumerate(zip(heads, columns)) if i not in used]
    bare = bool(ignored) and not joiner and sum(map("".join(texts).count, "/-")) < len(texts)
    notes = [head._replace(text=next(filter(None, column), "")) for head, column in ignored]
    notes += [head._replace(text=text) for head, column in ignored for text in ("YES", "NO") if text in column]
    checks = [*ignored, (Cell("the comment", "comment"), comments)]
    if not all(_can_ignore(records, head, column, bare) for head, column in checks):
        return False
    try:
        parts = _parse(texts, lines)
        if sum(len(part[1]) for part in parts) > records.entries.room:
            return False
        records.account([cells[used[0]]], [cells[i] for i in used], notes, marks)
    except (OSError, KeyError, ValueError, Refusal):
        return False
    for version, codes, code_lines, masked in parts:
        records.entries.extend(version, codes, code_lines)
        if masked:
            records.entries.warn(HOST_BITS, masked[0], len(masked))
    return True


def _can_ignore(records: Records, head: Cell, column: Column, bare: bool) -> bool:
    """Whether no value has a bearing on its row. `bare` says that some rows hold one address without a length."""
    texts = set(column)
    if {"YES", "NO"} <= texts:
        return False
    if head.role in ("note", "unknown", "comment"):
        texts = set("\n".join(texts - {"1"}).translate(SAME_DIGITS).split("\n"))
    is_open = bare and head.role not in ("note", "comment") and records.lead.get(head.name, 0) < SETTLED
    known = records.checked.setdefault((head, bare, is_open), set())
    for cell in (head._replace(text=text.strip()) for text in texts - known):
        is_entry = head.role != "comment" and (looks_like_address(cell.text) or MASK_LIKE.match(cell.text))
        widens = bare and (may_widen(cell) or (is_open and NUMBER.fullmatch(cell.text)))
        breaks = head.role == "end" or (head.name == "the note" and cell.text.rpartition(" ")[2] in BREAKS)
        if is_entry or widens or breaks or is_length(cell) or EXPIRY.search(cell.text) or mark_of(cell):
            return False
    known.update(texts if len(known) < 100_000 else ())
    return True


def _parse(texts: Column, lines: Sequence[int]) -> list[Part]:
    joined = "\n".join(texts)
    for mark in filter(joined.__contains__, ":-"):  # Take the families apart, then ranges and prefixes.
        marked = list(map(contains, texts, repeat(mark)))
        if not all(marked):
            halves = ((compress(texts, own), compress(lines, own)) for own in (marked, list(map(not_, marked))))
            return [part for own, own_lines in halves for part in _parse(list(own), list(own_lines))]
    version = 6 if ":" in joined else 4
    if "-" in joined:
        return [_ranges(version, texts, lines)]
    if "/" not in joined or "/\n" in joined + "\n":  # inet_pton() refuses a slash with no length after it.
        return [(version, _codes(version, texts, repeat(LENGTHS[version][""])), lines, [])]
    parts = list(map(str.partition, texts, repeat("/")))
    lengths = list(map(itemgetter(2), parts))
    written = _codes(version, map(itemgetter(0), parts), map(LENGTHS[version].__getitem__, lengths))
    codes = list(map(and_, written, map(KEEP[version].__getitem__, lengths)))
    masked = [] if written == codes else list(map(ne, written, codes))
    for text in dict(zip(compress(lengths, masked), compress(texts, masked))).values():
        parse_value(text)  # Whether host bits are refused depends only on the length.
    return [(version, codes, lines, list(compress(lines, masked)))]


def _codes(version: int, addresses: Iterable[str], last_bytes: Iterable[bytes]) -> list[int]:
    packed = map(add, map(inet_pton, repeat(FAMILY[version]), addresses), last_bytes)
    codes = list(map(int.from_bytes, packed, repeat("big")))  # type: ignore[arg-type]
    if version == 6 and min(codes) >> 40 <= MAPPED and any(code >> 40 == MAPPED for code in codes):
        raise ValueError("an IPv4 address in IPv6 form")
    return codes


def _ranges(version: int, texts: Column, lines: Sequence[int]) -> Part:
    """This is prefixes.cover() on codes, in which the address is shifted by 8 bits."""
    ends = _codes(version, "-".join(texts).split("-"), repeat(b"\0"))
    if len(ends) != 2 * len(texts) or any(map(gt, ends[::2], ends[1::2])):
        raise ValueError("not two ends in order")
    codes, code_lines, width = [], [], BITS[version] + 9
    for first, last, line in zip(ends[::2], ends[1::2], lines):
        while first <= last:
            size = 1 << (last - first + 256).bit_length() - 1
            size = first & -first if first & size - 1 else size
            codes.append(first | width - size.bit_length())
            code_lines.append(line)
            first += size
    return version, codes, code_lines, []
