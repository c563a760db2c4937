"""Text lists: comments, titles, a header, then a record per row."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import compress, repeat, zip_longest

from ..prefixes import NAMED
from . import bulk
from .columns import Cell
from .entries import AddressList, Refusal, UnknownForm, shown
from .header import DELIMITERS, Header, header_in_comments, loose_cells, read_csv, uncommented
from .records import VERDICT, Records, own_verdict
from .values import looks_like_address, not_an_address

BLOCK = 1 << 16
MAX_ROW = 4 << 20
OTHER_FORMATS = {
    r"alfwrapper-key-": "this is a key file; give it to --knock-key",
    r'\{|\[\s*(?:["{]|$)': "JSON starts here, after other text; remove what comes before it",
    r"<": "this is an HTML page or XML, not an address list; check the address that it was downloaded from",
    r"(?:[\d.]+\|)?(?:afrinic|apnic|arin|iana|lacnic|ripencc|nro)\|": "this is an RIR file; use a set with Country=",
    r"(?:0\.0\.0\.0|127\.0\.0\.1)\s+[\w-]+\.[\w.-]*[a-z]": "this is a hosts file, which lists names; list addresses",
    r"\S+\s+(?:no|off|false|0);\s*(?:#|$)": str(own_verdict("this row switches its address off")),
}
OTHER_FORMAT = re.compile("|".join(f"({pattern})" for pattern in OTHER_FORMATS))


class Rows:
    def __init__(self, text: str, entries: AddressList) -> None:
        self.text, self.records = text, Records(entries)
        self.offset = self.line = self.row_line = 0  # A row with a quoted line break ends below its `row_line`.
        self.header: Header | None = None
        self.comments: deque[str] = deque(maxlen=20)
        self.semicolon_cells = False  # Whether a leading ; follows an empty cell, and starts no comment.
        self.semicolon_line = 0  # The first line that was skipped for its ; but may be such a row.

    def read(self) -> None:
        try:
            if first := self._read_to_first_address():
                self._read_record(first)
            while self.offset < len(self.text):
                # Blocks start small, because a column of numbers is read row by row until it counts as scores.
                block = self.text[self.offset : self._line_end(self.offset + min(self.offset, BLOCK))]
                if self._read_in_bulk(block):
                    self.offset, self.line = self.offset + len(block) + 1, self.line + block.count("\n") + 1
                else:
                    for row in self._rows(self.offset + len(block)):
                        self._read_record(row)
        except Refusal as refusal:
            raise refusal.at(self.row_line) from None
        if self.semicolon_line and (self.semicolon_cells or not first):
            raise Refusal("this may be a comment or a row with an empty cell; write # for ;", self.semicolon_line)
        self.records.finish()

    def _read_to_first_address(self) -> str:
        """Find the header among the rows that have no address."""
        titles: list[tuple[int, str]] = []
        for row in self._rows(len(self.text)):
            if looks_like_address(row if titles else uncommented(row)):
                break
            first = next((cell.text for cell in loose_cells(row)), "")
            if first in NAMED or re.fullmatch(r"\W*\d[\d\W]*|[\w-]+(?:\.[\w-]+)+(?:/\d+)?", first):
                raise not_an_address(first)  # A mistyped entry is no title.
            header = Header(row)  # It may follow a title that looks like a header, such as "IP list".
            if self.header and self.header.names[1:] and not header.address_columns:
                self._read_record(row)
            self._use(header if header.address_columns else None, f"on line {self.row_line}")
            titles.append((self.row_line, row))
            if len(titles) > 20:
                raise not_an_address(titles[0][1]).at(titles[0][0])
        else:
            row = ""
        if not titles:
            self._use(header_in_comments(self.comments, row), "in a comment")
        elif not self.header:  # Names that mean nothing to us pass only in the clear shape of a table's header.
            line, title = titles[-1 if row else 0]
            header = Header(title)
            same_shape = header.delimiter != " " and len(header.names) == row.count(header.delimiter) + 1
            if not same_shape or re.search(r"[\d.:]", "".join(header.names)):
                raise _no_address(title).at(line)
            self.records.entries.warn("a row with no address was taken for the header", line)
            self._use(header, f"on line {line}")
        return row

    def _use(self, header: Header | None, place: str) -> None:
        self.header = header
        self.semicolon_cells = bool(header and header.delimiter == ";" and 0 not in header.address_columns)
        form = f"separated by {DELIMITERS.get(header.delimiter, 'spaces')}, header {place}" if header else "no header"
        self.records.entries.form = f"text, {form}"

    def _rows(self, end: int) -> Iterator[str]:
        """The rows up to an offset, without blank ones and comments."""
        while self.offset <= end:
            self.row_line = self.line + 1
            lines = [self._next_line()]
            row = lines[0].strip()
            if not row.strip(' \t,;|"\x1a'):
                continue
            if row.startswith(("#", "//")) or (row[0] == ";" and not self.semicolon_cells):
                if row[0] == ";" and row[1] != " " and looks_like_address(row):
                    self.semicolon_line = self.semicolon_line or self.line
                self.comments.appendleft(row)
                continue
            if not self.header and (other := OTHER_FORMAT.match(row)):
                raise Refusal(list(OTHER_FORMATS.values())[(other.lastindex or 1) - 1])
            if row.count('"') % 2 and '"' in uncommented(row):
                for source in self._quoted_lines(lines), lines:  # The second pass checks how the quote was closed.
                    own = self.header and self.header.delimiter.strip(" ")
                    strict = source is lines and len(lines) > 1
                    next(read_csv(source, own or max(DELIMITERS, key="".join(lines).count), strict))
            yield " ".join(lines)

    def _line_end(self, start: int) -> int:
        return end if (end := self.text.find("\n", start)) >= 0 else len(self.text)

    def _next_line(self) -> str:
        start, self.offset, self.line = self.offset, self._line_end(self.offset) + 1, self.line + 1
        if self.offset - start > MAX_ROW:
            raise Refusal(f"the line is longer than {MAX_ROW >> 20} MiB; put each entry on a line of its own")
        return self.text[start : self.offset - 1]

    def _quoted_lines(self, lines: list[str]) -> Iterator[str]:
        """The lines that the CSV reader asks for. Two stray quotes must not make one cell of the rows between them."""
        while len(lines) <= 100 and not (lines[1:] and looks_like_address(lines[-1].partition('"')[0])):
            yield lines[-1]
            lines.append(self._next_line())
        raise Refusal("a quote is never closed; close it, or remove it")

    def _read_record(self, row: str) -> None:
        cells = self.header.cells(row) if self.header else loose_cells(row)
        if self.header and [cell.text for cell in cells] == self.header.names:
            return  # Files joined end to end repeat their header.
        found = self.records.read(cells, self.row_line)
        if not found:
            raise _no_address(next((c.text for c in cells if c.text and c.role == "address"), uncommented(row).strip()))
        if self.header and found[0].role == "unknown" and self.header.address_columns:
            raise UnknownForm("the address is not where the header says; correct the header, or start it with #")
        self.semicolon_cells |= not self.header and found[0].name != "column 1" and ";" in row.split(found[0].text)[0]

    def _read_in_bulk(self, block: str) -> bool:
        self.row_line = self.line + 1
        if "#" in block:
            block = re.sub(r"(?m)^#.*" if self.header and self.header.names[1:] else r"(?<![ \t])[ \t]*#.*", "", block)
        if " - " in block and re.fullmatch(r"[0-9a-fA-F:./\n-]*", block.replace(" - ", "-")):
            block = block.replace(" - ", "-")
        lines: Sequence[int] = range(self.row_line, self.row_line + block.count("\n") + 1)
        if "\n\n" in f"\n{block}\n":
            rows = block.split("\n")
            block, lines = "\n".join(filter(None, rows)), list(compress(lines, rows))
        present = [mark for mark in DELIMITERS if mark in block]
        delimiter = self.header.delimiter if self.header else (*present, " ")[0]
        comments = (mark[-1] in block and mark in f"\n{block}" for mark in ("#", "\n;", "\n//", " //"))
        if not block or len(block) > MAX_ROW or any(comments):
            return False
        if delimiter == " " and (present or (" " in block and re.search(r"['\"]| (?:\W|to\b|thr)", block))):
            return False
        columns = _columns(block, delimiter, len(lines))
        names = [f"word {i} of column 1" if delimiter == " " else f"column {i}" for i in range(2, len(columns) + 1)]
        heads = self.header.heads if self.header else list(map(Cell, ["column 1", *names]))
        if len(columns) != len(heads) or len(columns[0]) != len(lines):
            return False
        loose = present[1:] or ('"' in block and delimiter in "".join(map("".join, columns)))
        if not self.header and (loose or not looks_like_address(columns[0][0]) or not all(map(all, columns[:-1]))):
            return False
        return bulk.read_table(self.records, heads, columns, lines)


def _columns(block: str, delimiter: str, count: int) -> Sequence[Sequence[str]]:
    if delimiter not in block and '"' not in block:
        return [block.split("\n")]
    # Each line break becomes a cell, so that it shows whether all rows are equally wide.
    cells = [] if '"' in block else f"{block}\n".replace("\n", f"{delimiter}\n{delimiter}").split(delimiter)[:-1]
    width = len(cells) // count
    columns: Sequence[Sequence[str]] = [cells[index::width] for index in range(width - 1)]
    if not cells or cells[width - 1 :: width] != ["\n"] * count:
        try:
            columns = list(zip_longest(*read_csv(block.split("\n"), delimiter, strict=True), fillvalue=""))
        except Refusal:
            return []
    padded = "'" in block or (" " in block and (f" {delimiter}" in block or f"{delimiter} " in block))
    return [list(map(str.strip, column, repeat(" '"))) for column in columns] if padded else columns


def _no_address(text: str) -> Refusal:
    return own_verdict(shown(text)) if any(map(VERDICT.search, text.split())) else not_an_address(text)
