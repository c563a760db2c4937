"""Match=: a regular expression that picks lines, entries or ranges from a text list."""

from __future__ import annotations

import re

from . import bulk
from .columns import Cell
from .entries import AddressList, Refusal
from .header import Header
from .records import Records
from .rows import OTHER_FORMATS, Rows
from .values import looks_like_address, not_an_address

COMMENTS = ("#", "//", "; ")


def holds_address(row: str) -> bool:
    return looks_like_address(row) and not row.lstrip().startswith(COMMENTS)


def read_matches(text: str, entries: AddressList, match: str) -> None:
    entries.selection = f"Match={match}"
    try:
        pattern = re.compile(match)
    except (re.error, OverflowError, RecursionError) as error:
        raise Refusal(f"Match={match} is not a regular expression: {error}; correct it") from None
    if pattern.groups > 2:
        raise Refusal(f"Match={match} has more than two groups; write the others as (?:...)")
    if re.match(r"(?i)\s*<(?:!doctype html|html)", text):
        raise Refusal(OTHER_FORMATS["<"])
    rows = text.split("\n")
    if not pattern.groups:
        # The header stays, because it says what the matching rows mean.
        first = next((index for index, row in enumerate(rows) if holds_address(row)), 0)
        above = [row if row.startswith(COMMENTS) or Header(row).fits(rows[first]) else "" for row in rows[:first]]
        return Rows("\n".join(above + [row if pattern.search(row) else "" for row in rows[first:]]), entries).read()
    texts, lines = [], []
    for line, row in enumerate(rows, 1):
        for found in pattern.finditer(row) if row.strip() and not row.lstrip().startswith(COMMENTS) else ():
            texts.append("-".join([group.strip() for group in found.groups() if group is not None]))
            lines.append(line)
    records, head = Records(entries), Cell("the captured text", "address")
    if texts and not bulk.read_table(records, [head], [texts], lines):
        for entry, line in zip(texts, lines):
            try:
                if not records.read([head._replace(text=entry)], line):
                    raise not_an_address(entry)
            except Refusal as refusal:
                raise refusal.at(line) from None
    records.finish()
