"""The names of a text list's columns, and how its rows are cut into cells."""

from __future__ import annotations

import re
from collections.abc import Iterable

from alfwrapper.lists.columns import Role, role_of
from alfwrapper.lists.entries import Refusal, shown
from alfwrapper.lists.records import Cell
from alfwrapper.lists.values import looks_like_address, not_an_address, split_words

DELIMITERS = "\t;,|"
COMMENT = re.compile(r"#|(?<=\s)//")
COMMENT_LEAD = re.compile(r"^[#;/ ]*(?:(?:columns|fields|format): *)?", re.I)
QUOTED = re.compile(r'"[^"]*"')
ONE_NAME = re.compile(r"\w+ (?:address|range|network|prefix|block|list)(?:e?s)?", re.I)
MAX_HEADER = 10_000
HOLDS_ADDRESSES = (Role.ADDRESS, Role.START)


class Header:
    def __init__(self, row: str) -> None:
        if len(row) > MAX_HEADER:
            raise not_an_address(row)
        unquoted = QUOTED.sub("", row)
        self.delimiter = max(DELIMITERS, key=unquoted.count)
        if self.delimiter not in unquoted:
            # "IP address" is one name, and "start end" is two.
            self.delimiter = "," if ONE_NAME.fullmatch(row.strip()) else " "
        self.names = split_row(row, self.delimiter) or [""]
        self.roles = [role_of(name) for name in self.names]
        self.labels = [shown(name) if name else f"column {index}" for index, name in enumerate(self.names, 1)]
        self.names_addresses = any(role in HOLDS_ADDRESSES for role in self.roles)

    def cells(self, row: str) -> list[Cell]:
        texts = split_row(row, self.delimiter)
        texts += [""] * (len(self.names) - len(texts))
        cells = list(map(Cell, self.labels, self.roles, texts))
        return cells + [Cell(f"column {i + 1}", Role.UNKNOWN, texts[i]) for i in range(len(cells), len(texts))]

    def fits(self, row: str) -> bool:
        """Whether the row has these columns, with an address under a name for one."""
        texts = split_row(row, self.delimiter)
        under = (text for role, text in zip(self.roles, texts) if role in HOLDS_ADDRESSES)
        return len(texts) == len(self.names) and any(map(looks_like_address, under))


def header_in_comments(comments: Iterable[str], row: str) -> Header | None:
    """Many feeds name their columns in a comment above the first row."""
    for comment in comments:
        # The # may itself be the name of a column of row numbers.
        for text in COMMENT_LEAD.sub("", comment), comment.replace("#", "id", 1):
            if len(text) < MAX_HEADER and text.count('"') % 2 == 0 and not looks_like_address(text):
                header = Header(text)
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
    return COMMENT.split(text, maxsplit=1)[0] if "#" in text or "//" in text else text
