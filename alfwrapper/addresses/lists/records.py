"""The meaning of one record: a row of text, or an object of JSON or YAML."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..prefixes import BITS, cover
from .entries import HOST_BITS, AddressList, Ended, Refusal, shown
from .values import MASK_LIKE, Value, between, is_address, looks_like_address, parse_value, split_words, with_length
from .words import EXPIRY, Cell, Marks, has_ended, is_harmless, mark_of, marks_of, marks_under

NUMBER = re.compile(r"[(\[]?([0-9]{1,39})(?:\.0+)?[)\]]?( .*)?")
# A note that says how far the address reaches, or that starts to: +255, len=24, 256 hosts, /24, "to 9".
EXTENT = re.compile(
    r"(?i)[+.]\d+$|(?:\dx)?f{4}[0-9a-f]{4}$|.*\b(?:\w{0,9}(?:len|length|mask)|cidr|prefix|subnet|size)[=: ]+/?\d"
    r"|\d+ ?(?:bits|hosts|addresses|ips)\b|.*(?<![\w/])/\d{1,3}\b|(?:[-~\u2013]|\.\.|to|through|thru) ?\.?\d{1,3}$"
)
BREAKS = ("-", "/", "..", "to", "~", "\u2013")  # What is left of a range or prefix that breaks off.
SETTLED = 100  # The lead at which a column of numbers counts as scores for the rest of the file.
SPLIT_IT = "put what to allow and what to deny in two files"


def is_length(cell: Cell) -> bool:
    """Whether the cell's name makes it a length. A name such as "cidr" stands for a prefix or for its length."""
    if cell.role == "address" and len(cell.text) <= 5 and NUMBER.fullmatch(cell.text):
        return bool(re.search(r"(?i)(?:cidr|prefix|pfx|subnet|block)(?:.?(?:ip)?v[46])?'$", cell.name))
    return cell.role == "length"


def may_widen(cell: Cell) -> bool:
    if cell.role in ("note", "comment"):
        return cell.role == "note" and bool(MASK_LIKE.fullmatch(cell.text)) and cell.text[0] != "0"
    if cell.role == "extent":
        return not re.fullmatch(r"|1(?:[.,]0+)?(?:E\+0+)?", cell.text)
    return bool(EXTENT.match(cell.text))


class Records:
    def __init__(self, entries: AddressList) -> None:
        self.entries = entries
        self.lead: dict[str, int] = {}  # For a column of numbers: rows that fit no block, less those that fit one.
        self.checked: dict[tuple[Cell, bool, bool], set[str]] = {}  # The values that the fast path found harmless.
        self._suspects: dict[str, int] = {}  # The first line that fits a block.
        self._judged: bool | None = None  # Whether the rows so far had a verdict.
        self._answers: set[Cell] = set()

    def read(self, cells: Iterable[Cell], line: int, above: Marks) -> list[Cell]:
        """Add the record's addresses, and return the cells that held them."""
        found: list[Cell] = []
        lengths: list[Cell] = []
        notes: list[Cell] = []
        for cell, is_entry in _parts(cells):
            # After a note, "/3" is no length.
            may_be_mask = found and cell.role in ("unknown", "address") and not (notes and "/" in cell.text)
            is_mask = may_be_mask and MASK_LIKE.fullmatch(cell.text)
            (lengths if is_mask or is_length(cell) else found if is_entry else notes).append(cell)
            if cell.role == "note" and is_address(cell.text) and " " not in cell.text:
                self.entries.warn(f"an address was skipped, because {cell.name} holds notes", line)
        if not found:
            return []
        self.entries.has_expiry |= any(cell.role == "expiry" or EXPIRY.search(cell.text) for cell in notes)
        try:
            self.account(found, lengths, notes, {**marks_of(notes), **above})
        except Ended:
            if self.entries.denies is not False:
                raise
            self.entries.warn("a row that is revoked or has expired was left out", line)
            for value in _values(found, lengths, notes):
                self.entries.ended[value.version] += [prefix.code for prefix in cover(*value[:3])]
            return found
        notes = [cell for cell in notes if cell.text and cell.role != "comment"]
        for value in _values(found, lengths, notes):
            for cell in notes if value.bare else ():
                self._check_beside(value, cell, line)
            if value.masked:
                self.entries.warn(HOST_BITS, line)
            codes = [prefix.code for prefix in cover(value.version, value.first, value.last)]
            self.entries.extend(value.version, codes, [line] * len(codes))
        return found

    def account(self, found: list[Cell], lengths: list[Cell], notes: list[Cell], marks: Marks) -> None:
        """Take a record's marks, and record which columns were used and which ignored."""
        for cell in found:
            marks = {**marks, **({"off": cell} if cell.role == "exception" else marks_under(cell.name))}
        for cell in (cell for cell in notes if cell.role == "unknown" and cell.text in ("YES", "NO")):
            self._answers.add(cell)
            if {cell._replace(text="YES"), no := cell._replace(text="NO")} <= self._answers:
                marks = {**marks, "off": no}
        if "off" in marks:
            self._require_counting([marks["off"], *(cell for cell in notes if mark_of(cell) == "off")])
        for mark, cell in (item for item in marks.items() if item[0] != "off"):
            said, verdict = f"{cell.name or 'the list'} says {shown(cell.text)}", mark.rstrip("?")
            if mark == "date":
                raise Refusal(f"{said}, which may be in the past; write the date like 2030-01-31")
            if self.entries.verdict not in ("", verdict):
                raise Refusal(f"{said}, but other entries are to {self.entries.verdict}; {SPLIT_IT}")
            self.entries.verdict, self.entries.verdict_cause = verdict, self.entries.verdict_cause or said
        judged = "allow" in marks or "deny" in marks
        if self._judged not in (None, judged):
            raise Refusal(f"some entries say '{self.entries.verdict}', and others have no verdict; {SPLIT_IT}")
        self._judged = judged
        self.entries.used.update({cell.name: None for cell in found + lengths})
        self.entries.ignored.update({cell.name: None for cell in notes if cell.text and cell.role != "comment"})

    def _require_counting(self, cells: list[Cell]) -> None:
        """To skip a row in doubt could open a deny list or lock someone out. To read it could open an allow list."""
        denies = self.entries.denies
        for cell in sorted(cells, key=has_ended, reverse=True):
            if has_ended(cell) or not (self.entries.forgives or (denies is not None and is_harmless(cell, denies))):
                fix = "delete an entry that has ended, move an exception to the opposite rule, or reword the note"
                cause = f"{cell.name or 'the list'} says {shown(cell.text)}, so the entry may not count"
                raise (Ended if has_ended(cell) else Refusal)(f"{cause}; {fix}")

    def _check_beside(self, address: Value, cell: Cell, line: int) -> None:
        """An unexplained cell never widens an address. Refuse the file if its author may have meant it to."""
        if may_widen(cell) or (cell.role == "end" and cell.text.isdigit()):
            raise Refusal(f"{shown(cell.text)} in {cell.name} may widen the address; write a prefix or a whole range")
        if cell.role == "note" or self.lead.get(cell.name, 0) >= SETTLED or not (digits := NUMBER.fullmatch(cell.text)):
            return
        bits, start, number = BITS[address.version], address.first, int(digits[1])
        usual = not digits[2] and number in (range(16, 31) if bits == 32 else (48, 56, 64))
        as_length = 4 <= number < bits and start % (1 << bits - number) == 0
        as_count = number > 1 and (start % 256 == 0 or (number >= 8 and start % number == number & number - 1 == 0))
        if usual or as_length or as_count or 0 < number - start < 1 << 24 < start:
            self._suspects.setdefault(cell.name, line)
            self.lead[cell.name] = self.lead.get(cell.name, 0) - 1
        elif number not in (bits, 1):  # These suit both readings.
            self.lead[cell.name] = self.lead.get(cell.name, 0) + 1

    def finish(self) -> None:
        fix = "write prefixes like 192.0.2.0/24, or add a header such as address,prefix_length or address,score"
        for name, lead in self.lead.items():
            if (line := self._suspects.get(name, 0)) and lead <= 0:
                raise Refusal(f"the number in {name} may be a prefix length or a count of addresses; {fix}", line)
            if (line and lead < SETTLED) or (lead >= SETTLED and "'" not in name):
                self.entries.warn(f"ignored {name}, which may hold prefix lengths; {fix}", line, 0)


def _parts(cells: Iterable[Cell]) -> Iterator[tuple[Cell, bool]]:
    """Split each cell into its addresses and the note after them. Also say whether a part is an address."""
    for cell in cells:
        may_hold = cell.role not in ("note", "comment", "expiry", "extent") and looks_like_address(cell.text)
        words = split_words(cell.text) if may_hold else []
        own = [word for word in words if is_address(word) or MASK_LIKE.fullmatch(word)]
        if not any(map(is_address, own)):
            yield cell, False
            continue
        if not all(word.isdigit() for word in words[: words.index(own[0])]):  # `uniq -c` puts a count first.
            raise Refusal(f"{shown(cell.text)}: text comes before the address; list only the addresses that count")
        if words[-1] in BREAKS:
            raise Refusal(f"{shown(cell.text)} breaks off; complete the range or prefix")
        own = [word for index, word in enumerate(own) if "/" not in word[:2] or words[index] == word]  # Not "room /3".
        yield from ((cell._replace(text=word), True) for word in own)
        taken = {*own, *(("mask", "netmask") if own[1:] else ())}
        if note := " ".join(word for word in words if word not in taken):
            yield Cell("the note", text=note), False


def _values(found: list[Cell], lengths: list[Cell], notes: list[Cell]) -> list[Value]:
    values, roles = [parse_value(cell.text) for cell in found], [cell.role for cell in found]
    if values[1:]:
        values = _combined(found, values, notes)
    for cell in filter(lambda cell: cell.text, lengths):
        if values[1:]:
            raise Refusal("a mask or length stands beside several addresses; write one prefix per row")
        values = [with_length(values[0], cell.text)]
    if lengths and values[0].bare:
        raise Refusal(f"{lengths[0].name} is empty; fill it in, with 32 or 128 for one address")
    if roles == ["end"] or (roles == ["start"] and (values[0].bare or any(cell.role == "end" for cell in notes))):
        raise Refusal(f"the range has no {'start' if roles == ['end'] else 'end'}; give both ends as whole addresses")
    return values


def _combined(found: list[Cell], values: list[Value], notes: list[Cell]) -> list[Value]:
    """Several addresses in one record: a range, or separate entries."""
    by_role, names = {cell.role: value for cell, value in zip(found, values)}, {cell.name for cell in found}
    first, second = sorted(values[:2], key=lambda value: not value.bare)
    is_pair = len(values) == 2 and first.version == second.version and first.bare
    if "end" in by_role and len(by_role) == len(found) and by_role.keys() <= {"start", "end", "address"}:
        whole = between(by_role.get("start") or by_role["address"], by_role["end"])
        if len(found) == 2 or whole[:3] == by_role["address"][:3]:
            return [whole]
    elif by_role.keys() == {"address"}:
        one_cell = len(names) == 1 and all(cell.name != "the note" for cell in notes)
        if one_cell or (len(values) == len(names) == 2 and first.version != second.version):
            return values
    elif by_role.keys() == {"unknown"} and is_pair and second.bare:
        # Without names, the row itself must confirm the range, with the matching length.
        lengths = [str(prefix.length) for prefix in cover(first.version, first.first, second.first)]
        if notes and lengths == notes[0].text.split()[:1]:
            return [between(first, second)]
    elif by_role.keys() == {"unknown"} and not notes and not (is_pair and second.first < first.first <= second.last):
        return values
    cause = f"{shown(found[0].text)} and {shown(found[1].text)} may be a range, two entries, or an entry and a note"
    raise Refusal(f"{cause}; join a range with a dash, and give a row only one entry")
