"""The meaning of one record: a row of text, or an object of JSON."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from alfwrapper.lists.columns import Numbers, Role, side_of
from alfwrapper.lists.entries import HOST_BITS, AddressList, Refusal, shown
from alfwrapper.lists.values import (
    MASK_LIKE,
    Value,
    between,
    looks_like_address,
    not_an_address,
    parse_value,
    split_words,
    with_length,
)
from alfwrapper.parsing.prefixes import cover

EXCEPTION = re.compile(r"^(?:!|(?:not|but|minus|without)$)|\b(?:except|excl|exclud\w+|nomatch|unless)\b", re.I)
VERDICT = re.compile(
    r"(?:\w+[=:] ?)?(?:allow(?:ed)?|deny|denied|permit(?:ted)?|accept|drop|reject|(?:un)?block(?:ed)?|pass|dunno|ignore"
    r"|exempt|disabled|inactive|expired|(?:white|black|allow|deny)list(?:ed)?)(?: (?:all|any|in|out|from)\b.*)?",
    re.I,
)
NUMBER = re.compile(r"[(\[]?([0-9]{1,39})(?:\.0+)?[)\]]?(?: \D.*)?")
# A note that says how far the address reaches: +255, -9, len=24, 256 hosts.
EXTENT = re.compile(
    r"[+.]\d+$|f{4}[0-9a-f]{4}$|.*\b(?:\w{0,9}(?:len|length|mask)|cidr|prefix|subnet|size)[=: ]+/?\d"
    r"|\d+ ?(?:bits|hosts|addresses|ips)\b|.*(?<![\w/])/\d{1,3}\b",
    re.I,
)
DANGLING = {"-", "/", "..", "to", "through", "thru", "~", "\u2013"}
NO = {"false", "no", "0", "none", "-"}
YES = {"true", "yes", "1"}


class Cell(NamedTuple):
    name: str  # For messages: "column 2", "'Network'".
    role: Role
    text: str


def has_verdict(text: str) -> bool:
    return bool(EXCEPTION.search(text) or VERDICT.fullmatch(text))


def own_verdict(what: str) -> Refusal:
    return Refusal(
        f"{what}: a list cannot hold verdicts or exceptions of its own; "
        "keep only addresses, with those to allow and those to deny in separate files"
    )


def switches(cell: Cell) -> bool:
    """Whether the cell's name and value together may take an address out of the list."""
    if cell.role is Role.EXCEPTION:
        return cell.text.lower() not in NO
    on = cell.text.lower() in YES and cell.name.lower().rstrip("'").endswith(("enabled", "active"))
    return cell.role is Role.VERDICT and not on


class Records:
    def __init__(self, entries: AddressList) -> None:
        self.entries = entries
        self.numbers = Numbers()
        self.within = ""  # The nearest key around the record that takes a side.
        self._first_side: tuple[str, str] | None = None

    def read(self, cells: Iterable[Cell], line: int) -> list[Cell]:
        """Add the record's addresses, and return the cells that held them."""
        found: list[Cell] = []
        lengths: list[Cell] = []
        others: list[Cell] = []
        for cell in _words(cells):
            if _is_length(cell, bool(found)):
                lengths.append(cell)
            elif not looks_like_address(cell.text):
                others.append(cell)
            elif cell.role is Role.NOTE:
                others.append(cell)
                self._skip(cell, line)
            else:
                found.append(cell)
        if not found:
            return []
        for cell in others:
            if has_verdict(cell.text):
                raise own_verdict(shown(cell.text))
        for cell in found + others:
            if switches(cell):
                raise own_verdict(cell.name)
        for cell in found:
            self.check_side(cell.name)
        values = _values(found, others)
        if len(values) > 1 and any(cell.text for cell in lengths):
            raise Refusal("a mask or length beside several addresses; write one prefix per row, like 192.0.2.0/24")
        for cell in lengths:
            if cell.text:
                values = [with_length(values[0], cell.text)]
        if lengths and values[0].bare:
            raise Refusal(f"{lengths[0].name} is empty; fill it in, with 32 or 128 for one address")
        if values[0].bare and found[0].role is Role.START:
            raise Refusal("the range has no end; give both ends, or write a prefix")
        for value in values:
            if value.bare:
                self._check_alone(value, others, line)
            self.add(value, line)
        return found

    def add(self, value: Value, line: int) -> None:
        if value.masked:
            self.entries.warn(HOST_BITS, line)
        for prefix in cover(value.version, value.first, value.last):
            self.entries.add(prefix, line)

    def check_side(self, name: str) -> None:
        """A file may call all its addresses a whitelist, but not some of them."""
        name = name if side_of(name) else self.within
        self._first_side = side, first_name = self._first_side or (side_of(name), name)
        if side_of(name) != side:
            raise own_verdict(name or first_name)

    def _skip(self, note: Cell, line: int) -> None:
        with suppress(Refusal):
            parse_value(note.text)
            self.entries.warn("an address was skipped, as its column or key is named like a note or a gateway", line)

    def _check_alone(self, address: Value, others: list[Cell], line: int) -> None:
        """Refuse if another cell may make this address the first of many."""
        for before, cell in zip([None, *others], others):
            if cell.role is Role.NOTE:
                continue
            number = NUMBER.fullmatch(cell.text)
            if (cell.role is Role.EXTENT and cell.text != "1") or EXTENT.match(cell.text):
                raise Refusal(
                    f"{shown(cell.text)} in {cell.name} may widen the address, and is not read; "
                    "write a prefix or a range, or name the column score or note"
                )
            after_dash = before and before.text in DANGLING and before.name.startswith(("word", "column"))
            if (cell.role is Role.END or after_dash) and number and len(cell.text) <= 3:
                raise Refusal(f"{cell.name} is not a whole address; write the end of the range in full")
            if number:
                self.numbers.see(cell.name, address, int(number[1]), line)


def _words(cells: Iterable[Cell]) -> Iterator[Cell]:
    """Drop empty cells, but not a missing length, and take apart those that hold an address and more."""
    for cell in cells:
        if cell.role is Role.NOTE or not looks_like_address(cell.text):
            if cell.text or cell.role is Role.LENGTH:
                yield cell
            continue
        words = split_words(cell.text)
        if words == [cell.text]:
            yield cell
            continue
        first = next((word for word in words if not word.isdigit()), cell.text)
        if not looks_like_address(first):
            if any(map(has_verdict, words)):
                raise own_verdict(shown(cell.text))
            raise Refusal(f"{shown(cell.text)}: text comes before the address; put the address first, or notes after #")
        if words[-1] in DANGLING:
            raise Refusal(f"{shown(cell.text)} breaks off; complete the range or prefix")
        for index, word in enumerate(words):
            if looks_like_address(word):
                yield cell._replace(text=word)
            else:
                yield Cell(f"word {index + 1} of {cell.name}", Role.UNKNOWN, word)


def _is_length(cell: Cell, after_address: bool) -> bool:
    if cell.role is Role.LENGTH:
        return True
    if cell.role is Role.ADDRESS and len(cell.text) <= 5 and NUMBER.fullmatch(cell.text):
        return True  # As in address,cidr.
    named = cell.role in (Role.START, Role.END, Role.EXTENT, Role.EXCEPTION)
    return after_address and not named and bool(MASK_LIKE.fullmatch(cell.text))


def _values(found: list[Cell], others: list[Cell]) -> list[Value]:
    values = [parse_value(cell.text) for cell in found]
    roles = [cell.role for cell in found]
    if len(found) == 1 and roles[0] not in (Role.START, Role.END):
        return values
    if Role.EXTENT in roles and len(found) > 1:
        raise Refusal(f"{found[roles.index(Role.EXTENT)].name} is not read; write a prefix, like 192.0.2.0/24")
    if roles.count(Role.END) == 1 and len(found) == 2 and (Role.START in roles or Role.ADDRESS in roles):
        end = roles.index(Role.END)
        return [between(values[1 - end], values[end])]
    if sorted(role.name for role in roles) == ["ADDRESS", "END", "START"]:
        whole = between(values[roles.index(Role.START)], values[roles.index(Role.END)])
        beside = values[roles.index(Role.ADDRESS)]
        if whole[:3] == beside[:3]:
            return [whole]
    if len(found) == 1:
        for cell in others:
            if {cell.role, *roles} == {Role.START, Role.END}:
                raise not_an_address(cell.text)
        if roles == [Role.END]:
            raise Refusal("the range has no start; give both ends")
        return values
    if not _is_plain_list(found, values, others):
        raise Refusal(
            f"{shown(found[0].text)} and {shown(found[1].text)} may be a range, or separate entries; join a range "
            "with a dash or name its columns start,end, and give other entries a row each"
        )
    return values


def _is_plain_list(found: list[Cell], values: list[Value], others: list[Cell]) -> bool:
    roles = {cell.role for cell in found}
    if len(values) == 2 and values[0].bare and values[1].bare and values[0].version == values[1].version:
        return False
    if roles == {Role.ADDRESS}:
        one_cell = len({cell.name for cell in found}) == 1 and not any(cell.name.startswith("word") for cell in others)
        return one_cell or len({value.version for value in values}) == len({cell.name for cell in found}) == 2
    return roles == {Role.UNKNOWN} and not others
