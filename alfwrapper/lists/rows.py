"""Text lists: comments, titles, a header, then a record per row."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator

from alfwrapper.lists import bulk
from alfwrapper.lists.columns import Role
from alfwrapper.lists.entries import AddressList, Refusal, shown
from alfwrapper.lists.header import HOLDS_ADDRESSES, Header, header_in_comments, loose_cells, uncommented
from alfwrapper.lists.records import Records, has_verdict, own_verdict
from alfwrapper.lists.values import looks_like_address, not_an_address
from alfwrapper.parsing.prefixes import NAMED

MAX_LINES = 15_000_000
MAX_ROW = 4 << 20
MAX_TITLES = 20
MAX_CELL_LINES = 100

OTHER_FORMATS = [
    (r"alfwrapper-key-", "this is a key file; give it to --knock-key"),
    (r'\{|\[\s*(?:["{]|$)', "JSON starts here, after other text; remove what comes before it"),
    (r"<", "this is an HTML page or XML, not an address list; check the address that it was downloaded from"),
    (
        r"(?:[\d.]+\|)?(?:afrinic|apnic|arin|iana|lacnic|ripencc|nro)\|",
        "this is an RIR delegation file, whose rows hold a first address and a count; convert it to prefixes",
    ),
    (r"(?:0\.0\.0\.0|127\.0\.0\.1)\s+[\w-]+\.[\w.-]*[a-z]", "this is a hosts file, which lists names; list addresses"),
]
OTHER_FORMAT = re.compile("|".join(f"({pattern})" for pattern, _ in OTHER_FORMATS))
# Above the header, this is a mistyped entry and no title.
MISTYPED = re.compile(r"\W*\d[\d\W]*|[\w-]+(?:\.[\w-]+)+(?:/\d+)?")
OPENS_QUOTE = re.compile(r'(?:^|[\t;,|]) ?"[^"]*$')
CLOSES_QUOTE = re.compile(r'[^"]*(?:""[^"]*)*" *(?:[\t;,|]|$)')
EMPTY = ' \t,;|"\x1a'


def read_rows(texts: Iterable[str], entries: AddressList) -> None:
    reader = Rows(entries)
    for line, block in _blocks(texts):
        column = reader.bulk_column()
        if column is None or not bulk.read_block(block, line, column, entries):
            reader.read_block(block, line)
    reader.finish()


def _blocks(texts: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Whole lines, less the last newline, and the number of the first."""
    line, rest = 1, ""
    for text in texts:
        block, newline, rest = (rest + text).rpartition("\n")
        if newline:
            yield line, block
            line += block.count("\n") + 1
        if len(rest) > MAX_ROW:
            raise Refusal(f"the line is longer than {MAX_ROW >> 20} MiB; put each entry on a line of its own", line)
        if line > MAX_LINES:
            raise Refusal(f"the list has more than {MAX_LINES:,} lines; remove blank lines and comments")
    yield line, rest


class Rows:
    """The general path, a row at a time."""

    def __init__(self, entries: AddressList) -> None:
        self.records = Records(entries)
        self.header: Header | None = None
        self.started = False  # Whether an address has been seen.
        self.comments: deque[str] = deque(maxlen=20)
        self.titles: list[tuple[int, str]] = []
        self.unclosed: list[tuple[int, str]] = []  # The lines so far of a row with a quoted line break.
        self.semicolon_cells = False  # Whether a leading ; follows an empty cell, and starts no comment.
        self.semicolon_line = 0  # The first line that was skipped for its ; but may be such a row.

    def bulk_column(self) -> str | None:
        """A pattern for a second column that would be ignored here, or None if every row needs a look."""
        if not self.started or self.unclosed or self.semicolon_cells:
            return None
        are_scores = self.records.numbers.are_scores
        if self.header is None:
            tag = rf"(?:[\t,;|]| +; *| +)(?:{bulk.TAG})"
            delimiters = [r"[\t,;|]"] * are_scores("column 2") + ["[ ]+"] * are_scores("word 2 of column 1")
            return "|".join([*(delimiter + bulk.SCORE for delimiter in delimiters), tag])
        first, *others = self.header.roles
        if first is not Role.ADDRESS or Role.ADDRESS in others or Role.LENGTH in others:
            return None
        if others and (others[0] is Role.NOTE or (others[0] is Role.UNKNOWN and are_scores(self.header.labels[1]))):
            return f"{re.escape(self.header.delimiter)}(?:{bulk.SCORE}|{bulk.TAG})"
        return ""

    def read_block(self, block: str, first_line: int) -> None:
        for line, row in enumerate(block.split("\n"), first_line):
            if self.unclosed or (row and row[0] != "#"):
                try:
                    self._read(row, line)
                except Refusal as refusal:
                    raise refusal.at(line) from None
            elif row and not self.started:
                self.comments.appendleft(row)

    def finish(self) -> None:
        if self.unclosed:
            raise self._never_closed()
        if not self.started and self.titles and not self.header:
            raise not_an_address(self.titles[0][1]).at(self.titles[0][0])
        if self.semicolon_line and (self.semicolon_cells or not self.started):
            raise self._comment_or_row()
        self.records.numbers.check()

    def _read(self, row: str, line: int) -> None:
        if self.unclosed:
            self.unclosed.append((line, row))
            still_open = row.count('"') % 2 == 0
            # Two stray quotes would make one cell of the rows between them.
            if looks_like_address(row.partition('"')[0]):
                message = "a quote is never closed before the next address; close it, or keep the cell on one line"
                raise Refusal(message, self.unclosed[0][0])
            if len(self.unclosed) > MAX_CELL_LINES or not (still_open or CLOSES_QUOTE.match(row)):
                raise self._never_closed()
            if still_open:
                return
            line, row = self.unclosed[0][0], " ".join(text for _, text in self.unclosed)
            self.unclosed = []
        elif self._skips(row.strip(), line):
            return
        elif row.count('"') % 2 and '"' in uncommented(row) and OPENS_QUOTE.search(row.replace('""', "")):
            self.unclosed = [(line, row)]
            return
        if self.started or self._starts(row, line):
            self._read_record(row, line)

    def _never_closed(self) -> Refusal:
        return Refusal("a quote is never closed; close it, or remove it", self.unclosed[0][0])

    def _skips(self, row: str, line: int) -> bool:
        if not row.strip(EMPTY):
            return True
        if row.startswith(("#", "//")) or (row[0] == ";" and not self._is_semicolon_row(row, line)):
            self.comments.appendleft(row)
            return True
        other = OTHER_FORMAT.match(row)
        if other and other.lastindex and not self.header:
            raise Refusal(OTHER_FORMATS[other.lastindex - 1][1])
        return False

    def _is_semicolon_row(self, row: str, line: int) -> bool:
        if not self.semicolon_cells and not row.startswith("; ") and looks_like_address(row):
            self.semicolon_line = self.semicolon_line or line
        return self.semicolon_cells

    def _comment_or_row(self) -> Refusal:
        message = "this may be a comment or a row with an empty first cell; start comments with #, or fill the cell"
        return Refusal(message, self.semicolon_line)

    def _use(self, header: Header | None) -> None:
        self.header = header
        self.semicolon_cells = bool(header and header.delimiter == ";" and header.roles[0] not in HOLDS_ADDRESSES)

    def _starts(self, row: str, line: int) -> bool:
        """Keep a row with no address as a title. At the first address, settle the header."""
        if looks_like_address(row if self.titles else uncommented(row)):
            self.started = True
            if not self.header:
                self._use(self._unknown_header(row) if self.titles else header_in_comments(self.comments, row))
            return True
        first = next(iter(loose_cells(row)), None)
        if first and (MISTYPED.fullmatch(first.text) or first.text in NAMED):
            raise not_an_address(first.text)
        header = Header(row)
        if header.names_addresses:
            self._use(header)  # It may follow a title that looks like one, such as "IP list".
        elif self.header and len(self.header.names) > 1:
            self._read_record(row, line)
        else:
            self._use(None)
        self.titles.append((line, row))
        if len(self.titles) > MAX_TITLES:
            raise not_an_address(self.titles[0][1]).at(self.titles[0][0])
        return False

    def _unknown_header(self, row: str) -> Header:
        """Names that mean nothing to us pass only in the clear shape of a table's head."""
        line, title = self.titles[-1]
        header = Header(title)
        wordy = all(re.fullmatch(r"[^\d.:]*", name) for name in header.names)
        if not wordy or header.delimiter == " " or len(header.names) != row.count(header.delimiter) + 1:
            raise (own_verdict(shown(title)) if has_verdict(title) else not_an_address(title)).at(line)
        self.records.entries.warn("a row with no address was taken for the header", line)
        return header

    def _read_record(self, row: str, line: int) -> None:
        cells = self.header.cells(row) if self.header else loose_cells(row)
        found = self.records.read(cells, line)
        if not found:
            if self.header and [cell.text for cell in cells] == self.header.names:
                return  # Files joined end to end repeat their header.
            texts = [cell.text for cell in cells if cell.text and cell.role is Role.ADDRESS]
            text = texts[0] if texts else uncommented(row).strip()
            raise own_verdict(shown(text)) if any(map(has_verdict, text.split())) else not_an_address(text)
        if self.header and found[0].role is Role.UNKNOWN and self.header.names_addresses:
            raise Refusal(
                f"the address is in {found[0].name}, not where the header says; move it, or correct the header"
            )
        if not self.header and found[0].name != "column 1" and ";" in row.partition(found[0].text)[0]:
            self.semicolon_cells = True
