"""The names of a text list's columns, and how its rows are cut into cells."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from .columns import Cell, role_of
from .entries import Refusal, shown
from .records import NO, NUMBER, YES, is_length
from .values import MASK_LIKE, looks_like_address, split_words

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
ONE_NAME = r"(?i)\s*\w+ (?:address|range|network|prefix|block|list)(?:e?s)?\s*"  # Unlike "start end".


class Header:
    def __init__(self, row: str) -> None:
        unquoted = re.sub(r'"[^"]*"', "", row := row[:10_000])
        self.delimiter = max(DELIMITERS, key=unquoted.count)
        if self.delimiter not in unquoted:
            self.delimiter = "," if re.fullmatch(ONE_NAME, row) else " "
        self.names = self.split(row) or [""]
        self.heads = [Cell(shown(n) if n else f"column {i}", role_of(n)) for i, n in enumerate(self.names, 1)]
        self.address_columns = [i for i, head in enumerate(self.heads) if head.role in ("address", "start")]

    def split(self, row: str) -> list[str]:
        if self.delimiter == " ":
            return split_words(uncommented(row))
        texts = next(read_csv([row], self.delimiter)) if '"' in row else row.split(self.delimiter)
        return [uncommented(text).strip().strip("'") for text in texts]

    def cells(self, row: str) -> list[Cell]:
        pairs = enumerate(zip_longest(self.heads, self.split(row)), 1)
        return [(head or Cell(f"column {i}"))._replace(text=text or "") for i, (head, text) in pairs]

    def fits(self, row: str) -> bool:
        """Whether the row has these columns. Names with only spaces between them may be prose, and need more proof."""
        texts = self.split(row)
        if len(texts) != len(self.names) or not any(looks_like_address(texts[i]) for i in self.address_columns):
            return False
        roles = " ".join("length" if is_length(cell) else cell.role for cell in self.cells(row))
        apart = re.search(r"unknown.* (?:length|end)\b", roles.partition("address")[2] + roles.partition("start")[2])
        prose = apart or ("end" in roles and "start" not in roles) or not all(map(_suits_its_name, self.cells(row)))
        return self.delimiter != " " or not prose


def _suits_its_name(cell: Cell) -> bool:
    if is_length(cell) or cell.role == "extent":
        return bool(NUMBER.fullmatch(cell.text) or MASK_LIKE.fullmatch(cell.text))
    switch = cell.role in ("verdict", "exception") and cell.text.lower() in YES | NO
    return switch or cell.role in ("note", "unknown") or cell.text == "-" or looks_like_address(cell.text)


def header_in_comments(comments: Iterable[str], row: str) -> Header | None:
    """Many feeds name their columns in a comment. Its # may itself be the name of a column of row numbers."""
    for comment in comments:
        for text in re.sub(r"(?i)^[#;/ ]*((columns|fields|format): *)?", "", comment), comment.replace("#", "id", 1):
            if not looks_like_address(text) and (header := Header(text)).names[1:] and header.fits(row):
                return header
    return None


def read_csv(rows: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    import csv

    try:
        yield from csv.reader(rows, delimiter=delimiter, skipinitialspace=True, strict=strict)
    except csv.Error:
        raise Refusal("a quote is never closed, or its cell is too long; check the quotes") from None


def loose_cells(row: str) -> list[Cell]:
    """The cells of a row in a file with no header, where any delimiter will do."""
    texts = (text.strip().strip("\"'") for text in re.split(r"[\t;,|]", uncommented(row)))
    return [Cell(f"column {index}", text=text) for index, text in enumerate(filter(None, texts), 1)]


def uncommented(text: str) -> str:
    return re.split(r"#|(?<=\s)//", text, maxsplit=1)[0] if "#" in text or "//" in text else text
