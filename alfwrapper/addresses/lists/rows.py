"""Text lists: comments, headings, a header, and a record per row. Markdown and plain YAML lists are such text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import compress

from ..prefixes import NAMED
from . import bulk
from .entries import AddressList, Refusal
from .records import Records
from .tables import DELIMITERS, Header, columns_of, header_in_comments, loose_cells, uncommented
from .values import looks_like_address, not_an_address
from .words import BRIEF, VERDICT, Marks, heading_mark, marks_under

BLOCK = 1 << 16
MAX_ROW = 4 << 20
HTML = "this is an HTML page or XML, not an address list; check where it came from"
OPEN_QUOTE = "a quote is never closed; close it, or remove it"
OTHER_FORMATS = {
    r"alfwrapper-key-": "this is a key file; give it to --knock-key",
    r'\{|\[\s*(?:["{]|$)': "JSON starts here, after other text; remove what comes before it",
    r"<": HTML,
    r"(?:[\d.]+\|)?(?:afrinic|apnic|arin|iana|lacnic|ripencc|nro)\|": "this is an RIR file; use a set with Country=",
    r"(?:0\.0\.0\.0|127\.0\.0\.1)\s+[\w-]+\.[\w.-]*[a-z]": "this is a hosts file, which lists names; list addresses",
    r"\S+\s+0;\s*(?:#|$)|[-*+] \[ \]": "this row switches its address off; delete it",
}
OTHER_FORMAT = re.compile("|".join(f"({pattern})" for pattern in OTHER_FORMATS))
BLANK = re.compile(r'[-=+\s,;|"\x1a]*|[|: ]*-[-|: ]*|\.\.\.|<!--.*-->|```.*|sep=.')
BULLET = r"(?:[-*+\u2022]|\d{1,4}[.)]) +(?:\[x\] )?"
KEY = re.compile(r"(?!\d+:$)[^,;\t|]*:(?: \[\])?|\[[\w -]+\]")  # Also a section of an INI file.
# What nginx, Apache and SPF put before an address.
KEYWORD = re.compile(rf"(?i)(?:({VERDICT})(?:\s+from)?|(require)(\s+not)?\s+ip)(?:\s+(?=[\da-f]*[.:])|$)|ip[46]:")
TOTAL = re.compile(r"(?i)[\W\d]*(?:grand |sub)?(?:totals?|sum|summe|gesamt)\b")
MARKDOWN = re.compile(rf"(?m)^ *(?:```|(?:{BULLET}|\|)[^,;\t\n]*?(?:\d\.\d|:\w*:))")


class Rows:
    def __init__(self, entries: AddressList) -> None:
        self.records, self.line, self.is_markdown = Records(entries), 0, False
        self.header: Header | None = None
        self.comments: list[str] = []  # Those above the first entry may name the columns.
        self.title: tuple[int, Header] | None = None  # The last row with no address above a table, and its line.
        self.headings: dict[int, Marks] = {}  # By depth: 0 is a title, 1 to 6 are comments, 7 is prose, then keys.
        self.open_row = ""  # The start of a row that has a line break in quotes.
        self.semicolon_line = 0  # A comment that may be a row whose first cell is empty.
        entries.form = "text, no header"

    def read(self, text: str) -> None:
        self.is_markdown, start = bool(MARKDOWN.search(text, 0, 20_000)), 0
        while start < len(text):
            # Blocks start small, because a column of numbers is read row by row until it counts as scores.
            end = text.find("\n", start + min(start, BLOCK)) % (len(text) + 1)
            block, start = text[start:end], end + 1
            if self.records.entries and not (self.is_markdown or self.open_row) and self._read_in_bulk(block):
                self.line += block.count("\n") + 1
                continue
            for row in block.split("\n"):
                self.line += 1
                try:
                    self._read_line(row)
                except Refusal as refusal:
                    raise refusal.at(self.line - self.open_row.count("\n")) from None
        if self.open_row:
            raise Refusal(OPEN_QUOTE, self.line + 1 - self.open_row.count("\n"))
        if self.semicolon_line and "column 1" not in self.records.entries.used:
            raise Refusal("this may be a comment or a row with an empty cell; write # for ;", self.semicolon_line)
        self._find_header("")
        self.records.finish()

    def _read_line(self, line: str) -> None:
        header, row = self.title[1] if self.title else self.header, (self.open_row + line).strip()
        if len(row) > MAX_ROW:
            raise Refusal(f"the line is longer than {MAX_ROW >> 20} MiB; put each entry on a line of its own")
        # Two stray quotes must not make one cell of the rows between them.
        if self.open_row and (looks_like_address(line.partition('"')[0]) or self.open_row.count("\n") > 100):
            raise Refusal(OPEN_QUOTE)
        if (self.is_markdown and "|" not in row) or row.startswith("```"):  # A table ends at any other line.
            self.header = self.title = header = None
            self.is_markdown ^= row.startswith("```")  # A block of code is a plain list.
        if BLANK.fullmatch(row):
            return
        is_cell = header and header.delimiter == ";" and 0 not in header.address_columns
        if row.startswith(("#", "//")) or (row[0] == ";" and not is_cell):
            if not header and re.match(r";\S" if self.records.entries else r";\S.*;", row) and looks_like_address(row):
                self.semicolon_line = self.semicolon_line or self.line
            self.comments = [row, *self.comments[:19]]
            is_heading = BRIEF.fullmatch(row[:200]) or (self.is_markdown and row[-1] != ".")
            self._open_heading(min(6, len(row) - len(row.lstrip("#"))) or 1, row if is_heading else "_")
        elif not (header and header.address_columns) and (other := OTHER_FORMAT.match(row)):
            raise Refusal(list(OTHER_FORMATS.values())[(other.lastindex or 1) - 1])
        elif row.count('"') % 2 and re.search(r'(?:^|[,;\t|]) *"(?:[^"]|"")*$', uncommented(row)):
            self.open_row += line + "\n"
        else:
            line = self.open_row.replace("\n", " ") + line
            self._read_row(re.sub(r"`|\*\*", "", line) if self.is_markdown else line)
            self.open_row = ""

    def _open_heading(self, depth: int, text: str) -> None:
        """It ends those that are deeper. A comment ends no key, and only mentions a verdict."""
        if re.search(r"\w", text):
            marks = {**(self.headings.get(7, {}) if depth == 7 else {}), **marks_under(text, depth < 7)}
            self.headings = {at: own for at, own in self.headings.items() if at < depth or depth < 8 <= at}
            self.headings.update({depth: marks} if marks and not looks_like_address(text) else {})

    def _marks(self) -> Marks:
        return {mark: cell for marks in self.headings.values() for mark, cell in marks.items()}

    def _read_row(self, row: str) -> None:
        if not looks_like_address(row if self.header or self.title else uncommented(row)):
            return self._read_other(row)
        self._find_header(row)
        marks = self._marks()
        if self.is_markdown and (bullet := re.match(rf" *{BULLET}(?:([^\W\d][\w ]*): +)?", row)):
            row, marks = row[bullet.end() :], {**marks, **marks_under(bullet[1] or "")}
        if keyword := None if self.header else KEYWORD.match(row := row.strip()):
            row = row[keyword.end() :]
            marks.update(marks_under(keyword[1] or ("deny" if keyword[3] else "allow" if keyword[2] else "")))
        cells = self.header.cells(row) if self.header else loose_cells(row, "address" if keyword else "unknown")
        if not (found := self.records.read(cells, self.line - self.open_row.count("\n"), marks)):
            raise not_an_address(next((c.text for c in cells if c.text and c.role == "address"), row.strip()))
        if self.header and found[0].role == "unknown" and self.header.address_columns:
            raise Refusal("the address is not where the header says; correct the header")

    def _read_other(self, row: str) -> None:
        """A row with no address is a total, a heading, a header or a title above one."""
        text, item = uncommented(row).strip(), self.is_markdown and re.match(rf" *{BULLET}", row)
        is_repeated = self.header and self.header.split(row) == self.header.names  # Files were joined end to end.
        if is_repeated or (self.records.entries and TOTAL.match(text)):
            return
        if KEY.fullmatch(text):
            return self._open_heading(8 + len(row) - len(row.lstrip()) + bool(item), text)
        first = next((cell.text for cell in loose_cells(text[len(item[0].lstrip()) :] if item else text)), "")
        if item or first in NAMED or re.fullmatch(r"\W*\d[\d\W]*|[\w-]+(?:\.[\w-]+)+(?:/\d+)?", first):
            raise not_an_address(first)  # A mistyped entry is no title.
        if self.is_markdown and "|" not in row:
            return self._open_heading(7, text)
        above, own = self.title[1] if self.title else self.header, Header(row)
        if above and above.names[1:] and above.address_columns and not own.address_columns:
            raise not_an_address(next((c.text for c in above.cells(row) if c.text and c.role == "address"), text))
        if self.header or (self.records.entries and not self.is_markdown) or (self.title and self.line > 1000):
            raise not_an_address(text)
        if len(list(filter(None, own.names))) == 1 or own.delimiter == " ":
            self.headings[0] = {**self.headings.get(0, {}), **marks_under(text, True)}
        self.title = self.line, own

    def _find_header(self, row: str) -> None:
        """Before a table's first row, or at the end of the file."""
        header, place = None if self.records.entries else header_in_comments(self.comments, row), "in a comment"
        if self.title:
            (line, header), self.title = self.title, None
            place = f"on line {line}"
            if not header.address_columns:  # Names that mean nothing to us pass only in the clear shape of a header.
                same_shape = header.delimiter != " " and len(header.names) == row.count(header.delimiter) + 1
                if not same_shape or re.search(r"[\d.:]", "".join(header.names)):
                    raise not_an_address(" ".join(header.names).strip()).at(line)
                self.records.entries.warn("a row with no address was taken for the header", line)
        if header:
            self.header, separator = header, DELIMITERS.get(header.delimiter, "spaces")
            self.records.entries.form = f"text, separated by {separator}, header {place}"

    def _read_in_bulk(self, block: str) -> bool:
        comments = []
        if len(block) > MAX_ROW or ("#" in block and any(map(heading_mark, re.findall(r"(?m)^[ \t]*#.*", block)))):
            return False
        if "#" in block:
            comments = re.findall(r"(?m)^[ \t]*[^#\s].*?#(.*)", block)
            block = re.sub(r"(?m)^#.*" if self.header and self.header.names[1:] else r"(?<![ \t])[ \t]*#.*", "", block)
        if " - " in block and re.fullmatch(r"[0-9a-fA-F:./\n-]*", block.replace(" - ", "-")):
            block = block.replace(" - ", "-")
        lines: Sequence[int] = range(self.line + 1, self.line + block.count("\n") + 2)
        if "\n\n" in f"\n{block}\n":
            rows = block.split("\n")
            block, lines = "\n".join(filter(None, rows)), list(compress(lines, rows))
        if not block or any(sign[-1] in block and sign in f"\n{block}" for sign in ("#", "\n;", "\n//", " //")):
            return False
        heads, columns = columns_of(block, self.header, len(lines))
        return bool(columns) and bulk.read_table(self.records, heads, columns, lines, self._marks(), comments)
