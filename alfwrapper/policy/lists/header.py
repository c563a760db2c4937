"""The names of a text list's columns, and how its rows are cut into cells."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

from alfwrapper.policy.lists.columns import Role, role_of
from alfwrapper.policy.lists.entries import Refusal, shown
from alfwrapper.policy.lists.records import Cell
from alfwrapper.policy.lists.values import ADDRESS_LIKE, split_words

DELIMITERS = "\t;,|"
COMMENT = re.compile(r"#|(?<=\s)//")
QUOTED = re.compile(r'"[^"]*"')
HOLDS_ADDRESSES = (Role.ADDRESS, Role.START)


class Header(NamedTuple):
    delimiter: str
    names: list[str]

    @property
    def roles(self) -> list[Role]:
        return [role_of(name) for name in self.names]

    @property
    def names_addresses(self) -> bool:
        return any(role in HOLDS_ADDRESSES for role in self.roles)

    def cells(self, row: str) -> list[Cell]:
        texts = split_row(row, self.delimiter)
        cells = []
        for index, (name, text) in enumerate(zip_longest(self.names, texts, fillvalue="")):
            role = role_of(name)
            cells.append(Cell(shown(name) if name else f"column {index + 1}", role, text))
        return cells

    def fits(self, row: str) -> bool:
        """Whether the row has these columns, with an address under a name for one."""
        texts = split_row(row, self.delimiter)
        under = (text for role, text in zip(self.roles, texts) if role in HOLDS_ADDRESSES)
        return len(texts) == len(self.names) and any(map(ADDRESS_LIKE.search, under))


def as_header(row: str) -> Header:
    unquoted = QUOTED.sub("", row)
    delimiter = max(DELIMITERS, key=unquoted.count)
    if delimiter not in unquoted:
        # "IP address" is one name, and "start end" is two.
        delimiter = "," if role_of(row) is Role.ADDRESS and len(row.split()) <= 2 else " "
    return Header(delimiter, split_row(row, delimiter))


def header_in_comments(comments: Iterable[str], row: str) -> Header | None:
    """Many feeds name their columns in a comment above the first row."""
    for comment in comments:
        # The # may itself be the name of a column of row numbers.
        for text in comment.lstrip("#;/ "), comment.replace("#", "id", 1):
            if len(text) < 1000 and text.count('"') % 2 == 0 and not ADDRESS_LIKE.search(text):
                header = as_header(text)
                if len(header.names) > 1 and header.fits(row):
                    return header
    return None


def split_row(row: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return split_words(uncommented(row))
    if '"' not in row:
        texts = row.split(delimiter)
    else:
        import csv

        try:
            texts = next(csv.reader([row], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            raise Refusal("a quoted cell is too long or malformed; check the quotes") from None
    return [uncommented(text).strip().strip("'") for text in texts]


def loose_cells(row: str) -> list[Cell]:
    """The cells of a row in a file with no header, where any delimiter will do."""
    texts = (text.strip().strip("\"'") for text in re.split(r"[\t;,|]", uncommented(row)))
    return [Cell(f"column {index}", Role.UNKNOWN, text) for index, text in enumerate(filter(None, texts), 1)]


def uncommented(text: str) -> str:
    return COMMENT.split(text, 1)[0]
