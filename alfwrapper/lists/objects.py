"""JSON lists: one document, or one per line, with the addresses at any depth."""

from __future__ import annotations

import json
import re
from typing import Any

from alfwrapper.lists.columns import Role, role_of, side_of
from alfwrapper.lists.entries import AddressList, Refusal, shown
from alfwrapper.lists.records import Cell, Records, has_verdict, own_verdict, switches
from alfwrapper.lists.values import MASK_LIKE, ONE_WORD, looks_like_address, not_an_address, parse_value, split_words

MAX_DEPTH = 32
MAX_VALUES = 10_000_000  # A parsed value takes up to 100 bytes, however short its text.

STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
NOT_SPACE = re.compile(r"\S")
# An object arrives as a tuple of pairs, which keeps repeated keys. Numbers arrive as bytes, unconverted.
DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str.encode, parse_float=str.encode)


def read_objects(text: str, entries: AddressList) -> None:
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise Refusal(f"the JSON holds more than {MAX_VALUES:,} values; convert it to a prefix per line")
    walk = Walk(text, entries)
    end = 0
    while start := NOT_SPACE.search(text, end):
        if start[0] not in "[{":
            raise Refusal("text follows the JSON; remove it", text.count("\n", 0, start.start()) + 1)
        try:
            several = end > 0
            document, end = DECODER.raw_decode(text, start.start())
            walk.document(document, several or bool(NOT_SPACE.search(text, end)))
        except json.JSONDecodeError as error:
            cut = error.msg.startswith("Unterminated") or not text[error.pos :].strip()
            cause = "is cut short; download it again" if cut else f"is broken at column {error.colno}; correct it"
            raise Refusal(f"the JSON {cause}", error.lineno) from None
        except RecursionError:
            raise _too_deep().at(text.count("\n", 0, start.start()) + 1) from None
        except Refusal as refusal:
            raise refusal.at(walk.line) from None
    walk.records.numbers.check()


def _too_deep() -> Refusal:
    return Refusal(f"the JSON nests more than {MAX_DEPTH} deep; convert it to a prefix per line")


def _text(scalar: Any) -> str:
    if isinstance(scalar, bytes):
        return scalar.decode()
    return "" if scalar is None else scalar.strip() if isinstance(scalar, str) else str(scalar).lower()


class Walk:
    """Visits every value in the order of the text. Each method says whether it found addresses."""

    def __init__(self, text: str, entries: AddressList) -> None:
        self.records = Records(entries)
        self.line = 1
        self._text = text
        self._strings = STRING.finditer(text)
        self._position = 0
        self._address_keys: set[str] = set()
        self._telling: list[Cell] = []  # Lengths and verdicts from nested values that hold no address.

    def document(self, value: Any, one_of_several: bool) -> None:
        key = Cell("the document", Role.UNKNOWN, "")
        if isinstance(value, tuple):
            self.object(value, 1)
        elif not one_of_several:
            self.array(value, key, 1)
        elif value and not self.row(value, key, 1):
            raise Refusal("this array holds no address; remove it")

    def array(self, items: list[Any], key: Cell, depth: int) -> bool:
        """Entries, objects or rows. Either all of its plain items and rows hold addresses, or none."""
        if depth > MAX_DEPTH:
            raise _too_deep()
        found = False
        stray: Refusal | None = None
        for item in items:
            if isinstance(item, tuple):
                found |= self.object(item, depth + 1)
            elif isinstance(item, list):
                if self.row(item, key, depth + 1):
                    found = True
                elif item and stray is None:
                    stray = Refusal("this array holds no address, unlike the others; remove it", self.line)
            elif looks_like_address(text := self._scalar(item)):
                if not found:  # Spares an overlong array the walk.
                    self.records.entries.need_room(len(items) - items.count("") - items.count(None), self.line)
                found = self._entry(text)
            elif text and has_verdict(text):
                self._tell([key._replace(text=text)])
                stray = stray or own_verdict(shown(text)).at(self.line)
            elif text and stray is None:
                stray = not_an_address(text).at(self.line)
        if stray and (found or key.role is Role.ADDRESS):
            raise stray
        pair = len(items) == 2 and all(map(_is_bare, items))
        if found and pair and ("range" in key.name.lower() or MASK_LIKE.fullmatch(items[1])):
            raise Refusal(f"{key.name} may be one range or two addresses; join a range with a dash, or add /32")
        return found

    def row(self, items: list[Any], key: Cell, depth: int) -> bool:
        """An array within an array is a row of a table with no header."""
        if depth > MAX_DEPTH or any(isinstance(item, (tuple, list)) for item in items):
            return self.array(items, key, depth)
        cells = [Cell(f"item {index}", Role.UNKNOWN, self._scalar(item)) for index, item in enumerate(items, 1)]
        return bool(self.records.read(cells, self.line))

    def object(self, pairs: tuple[tuple[str, Any], ...], depth: int, named_by: str = "") -> bool:
        """`named_by` is the key above, if that is an address."""
        if depth > MAX_DEPTH:
            raise _too_deep()
        cells = [Cell("the key", Role.ADDRESS, named_by)] if named_by else []
        lines = {"the key": self.line}
        nested = False
        outer, self._telling = self._telling, []
        for name, value in pairs:
            self._scalar(name)
            if looks_like_address(name):
                nested = self._keyed_by_address(name, value, depth)
                continue
            cell = Cell(shown(name), role_of(name), "")
            lines[cell.name] = self.line
            if name.lower() in ("error", "errors") and value:
                raise Refusal("this is an error reply, not an address list; check the download")
            if isinstance(value, (tuple, list)):
                nested |= self._nested(value, cell, depth)
                if value and cell.role in (Role.EXCEPTION, Role.VERDICT, Role.LENGTH):
                    cells.append(cell._replace(text="[...]"))
            else:
                cells.append(cell._replace(text=self._scalar(value)))
        cells += self._telling
        lines = {**{cell.name: self.line for cell in self._telling}, **lines}
        self._telling = outer
        found = self._record(cells, lines)
        if nested:
            _check_around(cells, lines)
        elif not found:
            self._tell([cell for cell in cells if cell.text and (cell.role is Role.LENGTH or _is_verdict(cell))])
        return found or nested

    def _tell(self, cells: list[Cell]) -> None:
        """Pass cells up to the object around them. A few are enough to decide it."""
        self._telling += cells[: 8 - len(self._telling)]

    def _scalar(self, value: Any) -> str:
        """The parser keeps no positions, so follow its strings through the text."""
        if isinstance(value, str):
            position = next(self._strings).start()
            self.line += self._text.count("\n", self._position, position)
            self._position = position
        return _text(value)

    def _entry(self, text: str) -> bool:
        if ONE_WORD.fullmatch(text):
            self.records.check_side("")
            self.records.add(parse_value(text), self.line)
            return True
        return bool(self.records.read([Cell("the text", Role.UNKNOWN, text)], self.line))

    def _keyed_by_address(self, address: str, value: Any, depth: int) -> bool:
        if isinstance(value, tuple):
            return self.object(value, depth + 1, named_by=address)
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, (tuple, list)) for item in items) or value is False:
            raise Refusal(f"the value of {shown(address)} is not understood; list the addresses in an array")
        cells = [Cell("the value", Role.UNKNOWN, self._scalar(item)) for item in items]
        return bool(self.records.read([Cell("the key", Role.UNKNOWN, address), *cells], self.line))

    def _nested(self, value: Any, key: Cell, depth: int) -> bool:
        line, outer = self.line, self.records.within
        self.records.within = key.name if side_of(key.name) else outer
        found = self.object(value, depth + 1) if isinstance(value, tuple) else self.array(value, key, depth + 1)
        self.records.within = outer
        if not found:
            return False
        if key.role in (Role.START, Role.END, Role.LENGTH):
            raise Refusal(f"{key.name} holds more than a plain value; write ranges like 192.0.2.1-192.0.2.9", line)
        if key.role is Role.NOTE:
            raise _unclear(key).at(line)
        if key.role in (Role.EXCEPTION, Role.VERDICT):
            raise own_verdict(key.name).at(line)
        return True

    def _record(self, cells: list[Cell], lines: dict[str, int]) -> bool:
        line = next((lines[cell.name] for cell in cells if looks_like_address(cell.text)), self.line)
        try:
            found = self.records.read(cells, line)
        except Refusal as refusal:
            raise refusal.at(line) from None
        self._address_keys.update(cell.name for cell in found)
        for cell in [] if found else cells:
            # A small number under such a name is a total, as in "prefixes": 120.
            total = cell.text.isdigit() and len(cell.text) < 8
            if cell.text and not total and (cell.role is Role.ADDRESS or cell.name in self._address_keys):
                raise not_an_address(cell.text).at(lines[cell.name])
        return bool(found)


def _is_bare(item: Any) -> bool:
    return isinstance(item, str) and len(split_words(item)) == 1 and not re.search("[/-]", item)


def _is_verdict(cell: Cell) -> bool:
    return switches(cell) or (cell.role is not Role.NOTE and has_verdict(cell.text))


def _unclear(key: Cell) -> Refusal:
    return Refusal(f"{key.name} holds an address that may or may not belong to the list; remove it, or rename the key")


def _check_around(cells: list[Cell], lines: dict[str, int]) -> None:
    """An object's plain values may speak for all the addresses nested in it."""
    for cell in cells:
        if cell.role is Role.UNKNOWN and looks_like_address(cell.text):
            raise _unclear(cell).at(lines[cell.name])
        if cell.text and _is_verdict(cell):
            raise own_verdict(cell.name).at(lines[cell.name])
        if cell.text and cell.role is Role.LENGTH:
            raise Refusal(
                f"{cell.name} stands apart from its addresses; write prefixes like 192.0.2.0/24", lines[cell.name]
            )
