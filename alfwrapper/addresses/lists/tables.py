"""The names of a text list's columns, and how its rows are cut into cells."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat, zip_longest

from .entries import Refusal, shown
from .records import NUMBER, is_length
from .values import MASK_LIKE, looks_like_address, split_words
from .words import NO, YES, Cell, role_of

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
ONE_NAME = r"(?i)\s*\w+ (?:address|range|network|prefix|block|list)(?:e?s)?\s*"  # Unlike "start end".
COMMENT = re.compile(r"#|(?<=\s)//")


class Header:
    def __init__(self, row: str) -> None:
        unquoted = re.sub(r'"[^"]*"', "", row := row[:10_000])
        self.delimiter = max(DELIMITERS, key=unquoted.count)
        if self.delimiter not in unquoted:
            self.delimiter = "," if re.fullmatch(ONE_NAME, row) else " "
        self.names = self.split(row) or [""]
        self.heads = [Cell(shown(n) if n else f"column {i}", role_of(n)) for i, n in enumerate(self.names, 1)]
        self.address_columns = [i for i, head in enumerate(self.heads) if head.role in ("address", "start")]

    def _cut(self, row: str) -> list[str]:
        if self.delimiter == " ":
            return [row]
        return next(read_csv([row], self.delimiter)) if '"' in row else row.split(self.delimiter)

    def split(self, row: str) -> list[str]:
        texts = [uncommented(text).strip().strip("'") for text in self._cut(row)]
        return split_words(uncommented(row)) if self.delimiter == " " else texts

    def cells(self, row: str) -> list[Cell]:
        texts, width = self.split(row), len(self.heads)
        if self.delimiter == " ":  # The last column takes the rest of the line.
            texts[width - 1 :] = [" ".join(texts[width - 1 :])]
        pairs = enumerate(zip_longest(self.heads, texts), 1)
        cells = [(head or Cell(f"column {i}"))._replace(text=text or "") for i, (head, text) in pairs]
        return cells + [comment for text in self._cut(row) for comment in comment_in(text)]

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
    if cell.role in ("verdict", "exception", "switch"):
        return bool(YES.fullmatch(text := cell.text.lower()) or NO.fullmatch(text) or text == "0")
    return cell.role not in ("address", "start", "end") or cell.text == "-" or looks_like_address(cell.text)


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


def loose_cells(row: str, role: str = "unknown") -> list[Cell]:
    """The cells of a row in a file with no header, where any delimiter will do. The first has the given role."""
    texts = filter(None, (text.strip().strip("\"'") for text in re.split(r"[\t;,|]", uncommented(row))))
    cells = [Cell(f"column {i}", role if i == 1 else "unknown", text) for i, text in enumerate(texts, 1)]
    return cells + comment_in(row)


def uncommented(text: str) -> str:
    return COMMENT.split(text, maxsplit=1)[0] if "#" in text or "//" in text else text


def comment_in(text: str) -> list[Cell]:
    return [Cell("the comment", "comment", comment.strip()) for comment in COMMENT.split(text, maxsplit=1)[1:]]


def columns_of(block: str, header: Header | None, count: int) -> tuple[list[Cell], Sequence[Sequence[str]]]:
    """Cut many rows at once. There are no columns if that might differ from cutting them one by one."""
    present = [mark for mark in DELIMITERS if mark in block]
    delimiter = header.delimiter if header else (*present, " ")[0]
    columns: Sequence[Sequence[str]] = [block.split("\n")]
    if delimiter == " " and (present or "'" in block or '"' in block):
        return [], []
    if delimiter == " " and " " in block and not header:
        if not looks_like_address(block.partition(" ")[0]):
            return [], []
        return [Cell("column 1"), Cell("the note")], list(zip(*map(str.partition, columns[0], repeat(" "))))[::2]
    if delimiter in block or '"' in block:
        # Each line break becomes a cell, so that it shows whether all rows are equally wide.
        cells = [] if '"' in block else f"{block}\n".replace("\n", f"{delimiter}\n{delimiter}").split(delimiter)[:-1]
        width = len(cells) // count
        columns = [cells[index::width] for index in range(width - 1)]
        if not cells or cells[width - 1 :: width] != ["\n"] * count:
            try:
                columns = list(zip_longest(*read_csv(block.split("\n"), delimiter, strict=True), fillvalue=""))
            except Refusal:
                return [], []
        if "'" in block or f" {delimiter}" in block or f"{delimiter} " in block:
            columns = [list(map(str.strip, column, repeat(" '"))) for column in columns]
    heads = header.heads if header else [Cell(f"column {i}") for i in range(1, len(columns) + 1)]
    is_sound = len(columns) == len(heads) and len(columns[0]) == count
    if is_sound and not header:
        is_loose = present[1:] or ('"' in block and delimiter in "".join(map("".join, columns)))
        is_sound = not is_loose and looks_like_address(columns[0][0]) and all(map(all, columns[:-1]))
    return heads, columns if is_sound else []
