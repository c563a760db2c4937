"""The meaning of one record: a row of text, or an object of JSON."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..prefixes import BITS, cover
from .columns import Cell, side_of
from .entries import HOST_BITS, AddressList, Refusal, UnknownForm, shown
from .values import (
    MASK_LIKE,
    Value,
    between,
    is_host_and_network,
    looks_like_address,
    parse_value,
    split_words,
    with_length,
)

VERDICT = re.compile(
    r"^!|\b(?:except|excl|exclud\w+|nomatch|unless)\b|^(?:\w+[=:] ?)?(?:allow(?:ed)?|deny|denied|permit(?:ted)?|accept"
    r"|drop|reject|(?:un)?block(?:ed)?|pass|dunno|ignore|exempt|disabled|inactive|expired"
    r"|(?:white|black|allow|deny)list(?:ed)?)(?: (?:all|any|in|out|from)\b.*)?$",
    re.I,
)
NEGATION = re.compile(r"(?i)not|but|minus|without")
NUMBER = re.compile(r"[(\[]?([0-9]{1,39})(?:\.0+)?[)\]]?(?: \D.*)?")
# A note that says how far the address reaches: +255, len=24, 256 hosts.
EXTENT = re.compile(
    r"(?i)[+.]\d+$|f{4}[0-9a-f]{4}$|.*\b(?:\w{0,9}(?:len|length|mask)|cidr|prefix|subnet|size)[=: ]+/?\d"
    r"|\d+ ?(?:bits|hosts|addresses|ips)\b|.*(?<![\w/])/\d{1,3}\b"
)
DANGLING = {"-", "/", "..", "to", "through", "thru", "~", "\u2013"}
YES, NO = {"true", "yes", "1"}, {"false", "no", "0", "none", "-"}
USUAL_LENGTHS = {4: range(16, 31), 6: (48, 56, 64)}
SETTLED = 100  # The lead at which a column of numbers counts as scores for the rest of the file.
NAME_IT = "write prefixes like 192.0.2.0/24, or add a header such as address,prefix_length or address,score"


def own_verdict(what: str, kind: type[Refusal] = Refusal) -> Refusal:
    fix = "put what to allow and what to deny in two files, or in two sets that use Select= or Match="
    return kind(f"{what}: a list cannot hold verdicts or exceptions of its own; {fix}")


def is_verdict(cell: Cell) -> bool:
    """Whether the cell's value, or its name and value together, may take an address out of the list."""
    if cell.role == "verdict":
        return not (cell.text.lower() in YES and cell.name.lower().endswith(("enabled'", "active'")))
    return cell.text.lower() not in NO if cell.role == "exception" else bool(VERDICT.search(cell.text))


def is_length(cell: Cell) -> bool:
    """Whether the cell's name makes it a length. A name such as "cidr" stands for a prefix or for its length."""
    if cell.role == "address" and len(cell.text) <= 5 and NUMBER.fullmatch(cell.text):
        return bool(re.search(r"(?i)(?:cidr|prefix|pfx|subnet|block)(?:.?(?:ip)?v[46])?'$", cell.name))
    return cell.role == "length"


class Records:
    def __init__(self, entries: AddressList) -> None:
        self.entries = entries
        self.within = ""  # The nearest JSON key around the record that takes a side.
        self.lead: dict[str, int] = {}  # For a column of numbers: rows that fit no block, less those that fit one.
        self.harmless: dict[tuple[str, bool], set[str]] = {}  # Values that the fast path has checked, by column.
        self._suspects: dict[str, tuple[int, int]] = {}  # The first line and number that fit a block.
        self._first_side: str | None = None

    def read(self, cells: Iterable[Cell], line: int) -> list[Cell]:
        """Add the record's addresses, and return the cells that held them."""
        found: list[Cell] = []
        lengths: list[Cell] = []
        others: list[Cell] = []
        for cell in _words(cells):
            is_mask = bool(found and cell.role in ("unknown", "address") and MASK_LIKE.fullmatch(cell.text))
            if is_mask and others and "/" in cell.text:  # In a note, "/3" counts only if it fits the address.
                is_mask = not with_length(parse_value(found[0].text), cell.text).masked
            is_address = cell.role != "note" and looks_like_address(cell.text)
            (lengths if is_mask or is_length(cell) else found if is_address else others).append(cell)
            if cell.role == "note" and looks_like_address(cell.text) and re.fullmatch(r"[0-9a-fA-F:./-]+", cell.text):
                self.entries.warn(f"an address was skipped, because {cell.name} holds notes", line)
        if not found:
            return []
        for cell in others + found:
            in_prose = cell.name.startswith("word") and cell is not others[0]
            if is_verdict(cell) or (not in_prose and NEGATION.fullmatch(cell.text)):
                raise own_verdict(cell.name if cell.role in ("exception", "verdict") else shown(cell.text))
        self.account(found, lengths, others)
        values = _values(found, lengths, others)
        if len(values) == 2 and is_host_and_network(*sorted(values, key=lambda value: not value.bare)):
            self.entries.warn("this row has an address and its network, and both count; use Match= to pick one", line)
        for value in values:
            if value.bare:
                self._check_alone(value, others, line)
            if value.masked:
                self.entries.warn(HOST_BITS, line)
            codes = [prefix.code for prefix in cover(value.version, value.first, value.last)]
            self.entries.extend(value.version, codes, [line] * len(codes))
        return found

    def account(self, found: list[Cell], lengths: list[Cell], others: list[Cell]) -> None:
        """Record which columns were used and which ignored."""
        self.entries.used.update({cell.name: None for cell in found + lengths})
        for name in (cell.name if side_of(cell.name) else self.within for cell in found):
            self._first_side = name if self._first_side is None else self._first_side
            if side_of(name) != side_of(self._first_side):  # A whole file may be a whitelist, but not a part of it.
                raise own_verdict(name or self._first_side)
        for cell in others:
            name = "the words after the address" if cell.name.startswith("word") else cell.name
            self.entries.ignored[name] = None
            is_status = name.lower().endswith(("status'", "'state'")) if "'" in name else cell.text in ("no", "false")
            if is_status and not self.entries.selection:
                self.entries.warn(f"ignored {name}, so every row counts; pick rows with Select= or Match=", 0, 0)

    def finish(self) -> None:
        for name, lead in self.lead.items():
            line, number = self._suspects.get(name, (0, 0))
            if line and lead <= 0:
                raise Refusal(f"the {number} in {name} may be a prefix length or a count of addresses; {NAME_IT}", line)
            if (line and lead < SETTLED) or (lead >= SETTLED and "'" not in name):
                self.entries.warn(f"ignored {name}, which may hold prefix lengths; {NAME_IT}", line, 0)

    def _check_alone(self, address: Value, others: list[Cell], line: int) -> None:
        """An unexplained cell never widens an address. Refuse the file if its author may have meant it to."""
        for before, (name, role, text, _) in zip([Cell(""), *others], others):
            extent = text != "1" if role == "extent" else EXTENT.match(text)
            if (MASK_LIKE.fullmatch(text) and text[0] != "0") if role == "note" else extent:
                raise Refusal(f"{shown(text)} in {name} may widen the address, and is not read; write a prefix")
            if role == "note" or not (digits := NUMBER.fullmatch(text)):
                continue
            if len(text) <= 3 and (role == "end" or (before.text in DANGLING and before.name[0] != "'")):
                raise Refusal(f"{name} is not a whole address; write the end of the range in full")
            if self.lead.setdefault(name, 0) < SETTLED:
                if _fits_a_block(address, number := int(digits[1])):
                    self._suspects.setdefault(name, (line, number))
                    self.lead[name] -= 1
                elif number not in (BITS[address.version], 1):  # These suit both readings.
                    self.lead[name] += 1


def _fits_a_block(address: Value, number: int) -> bool:
    bits, start = BITS[address.version], address.first
    as_length = number in USUAL_LENGTHS[address.version] or (4 <= number < bits and start % (1 << bits - number) == 0)
    as_count = number > 1 and (start % 256 == 0 or (number >= 8 and start % number == number & number - 1 == 0))
    return as_length or as_count or 0 < number - start < 1 << 24 < start


def _words(cells: Iterable[Cell]) -> Iterator[Cell]:
    """Drop empty cells, but not a missing length, and split those that hold an address and more."""
    for cell in cells:
        if cell.role != "note" and looks_like_address(cell.text):
            words = split_words(cell.text)
            if not looks_like_address(next((word for word in words if not word.isdigit()), cell.text)):
                misplaced = UnknownForm(f"{shown(cell.text)}: text comes before the address; put the address first")
                raise own_verdict(shown(cell.text)) if any(map(VERDICT.search, words)) else misplaced
            if words[-1] in DANGLING:
                raise Refusal(f"{shown(cell.text)} breaks off; complete the range or prefix")
            for index, word in enumerate(words, 1):
                own = looks_like_address(word)
                yield Cell(cell.name, cell.role, word) if own else Cell(f"word {index} of {cell.name}", text=word)
        elif cell.text or cell.role == "length":
            yield cell


def _values(found: list[Cell], lengths: list[Cell], others: list[Cell]) -> list[Value]:
    values, roles = [parse_value(cell.text) for cell in found], [cell.role for cell in found]
    if roles[1:] and "extent" in roles:
        raise Refusal(f"{found[roles.index('extent')].name} is not read; write a prefix, like 192.0.2.0/24")
    values = _combined(found, values, others) if roles[1:] else values
    for cell in filter(lambda cell: cell.text, lengths):
        if values[1:]:
            raise UnknownForm("a mask or length stands beside several addresses; write one prefix per row")
        values = [with_length(values[0], cell.text)]
    if lengths and values[0].bare:
        raise Refusal(f"{lengths[0].name} is empty; fill it in, with 32 or 128 for one address")
    if roles == ["end"] or (roles == ["start"] and (values[0].bare or any(cell.role == "end" for cell in others))):
        raise Refusal(f"the range has no {'start' if roles == ['end'] else 'end'}; give both ends as whole addresses")
    return values


def _combined(found: list[Cell], values: list[Value], others: list[Cell]) -> list[Value]:
    """Several addresses in one record: a range, or separate entries."""
    by_role, names = {cell.role: value for cell, value in zip(found, values)}, {cell.name for cell in found}
    (first, second), versions = values[:2], {value.version for value in values}
    if "end" in by_role and len(by_role) == len(found) and by_role.keys() <= {"start", "end", "address"}:
        whole = between(by_role.get("start") or by_role["address"], by_role["end"])
        if len(found) == 2 or whole[:3] == by_role["address"][:3]:
            return [whole]
    elif len(values) == 2 and first.bare and second.bare and len(versions) == 1:
        # Without names, the row itself must confirm the range, with the matching length.
        lengths = [str(prefix.length) for prefix in cover(first.version, first.first, second.first)]
        if by_role.keys() == {"unknown"} and others and lengths == [others[0].text]:
            return [between(first, second)]
    elif by_role.keys() == {"unknown"} and not others:
        return values
    elif by_role.keys() == {"address"}:
        one_cell = len(names) == 1 and not any(cell.name.startswith("word") for cell in others)
        if one_cell or len(versions) == len(names) == 2:
            return values
    cause = f"{shown(found[0].text)} and {shown(found[1].text)} may be a range or separate entries"
    raise UnknownForm(f"{cause}; join a range with a dash, and give other entries a row each")
