"""JSON lists: one document, or one per line, with the addresses at any depth."""

from __future__ import annotations

import json
import re
from typing import Any

from alfwrapper.policy.lists.columns import Role, role_of, side_of
from alfwrapper.policy.lists.entries import AddressList, Refusal, shown
from alfwrapper.policy.lists.records import Cell, Records, has_verdict, own_verdict, switches
from alfwrapper.policy.lists.values import ADDRESS_LIKE, not_an_address, parse_value, split_words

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
            document, end = DECODER.raw_decode(text, start.start())
            walk.array([document], Cell("the document", Role.UNKNOWN, ""), 0)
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

    def array(self, items: list[Any], key: Cell, depth: int, is_row: bool = False) -> bool:
        if depth > MAX_DEPTH:
            raise _too_deep()
        found = False
        row: list[Cell] = []
        stray: Refusal | None = None
        for item in items:
            if isinstance(item, tuple):
                found |= self.object(item, depth + 1)
            elif isinstance(item, list):
                found |= self.array(item, key, depth + 1, is_row=depth > 0)
            elif text := self._scalar(item):
                if is_row:
                    row.append(Cell(f"item {len(row) + 1}", Role.UNKNOWN, text))
                elif key.role is not Role.NOTE and ADDRESS_LIKE.search(text):
                    found = self._entry(text)
                elif stray is None:
                    stray = (own_verdict(shown(text)) if has_verdict(text) else not_an_address(text)).at(self.line)
        if stray and (found or key.role is Role.ADDRESS):
            raise stray
        if found and "range" in key.name.lower() and len(items) == 2 and all(map(_is_bare, items)):
            raise Refusal(f"{key.name} may be one range or two addresses; join a range with a dash, or add /32")
        return bool(row and self.records.read(row, self.line)) or found

    def object(self, pairs: tuple[tuple[str, Any], ...], depth: int, named_by: str = "") -> bool:
        """`named_by` is the key above, if that is an address."""
        if depth > MAX_DEPTH:
            raise _too_deep()
        cells = [Cell("the key", Role.ADDRESS, named_by)] if named_by else []
        lines = {"the key": self.line}
        nested = False
        for name, value in pairs:
            self._scalar(name)
            if ADDRESS_LIKE.search(name):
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
        found = self._record(cells, lines)
        if nested:
            _check_around(cells, lines)
        return found or nested

    def _scalar(self, value: Any) -> str:
        """The parser keeps no positions, so follow its strings through the text."""
        if isinstance(value, str):
            position = next(self._strings).start()
            self.line += self._text.count("\n", self._position, position)
            self._position = position
        return _text(value)

    def _entry(self, text: str) -> bool:
        if re.fullmatch(r"[0-9a-fA-F:./]+", text):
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
        if key.role in (Role.EXCEPTION, Role.VERDICT):
            raise own_verdict(key.name).at(line)
        return True

    def _record(self, cells: list[Cell], lines: dict[str, int]) -> bool:
        line = next((lines[cell.name] for cell in cells if ADDRESS_LIKE.search(cell.text)), self.line)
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


def _check_around(cells: list[Cell], lines: dict[str, int]) -> None:
    """An object's plain values may speak for all the addresses nested in it."""
    for cell in cells:
        if cell.text and (switches(cell) or (cell.role is not Role.NOTE and has_verdict(cell.text))):
            raise own_verdict(cell.name).at(lines[cell.name])
        if cell.text and cell.role is Role.LENGTH and cell.name != "'length'":
            raise Refusal(
                f"{cell.name} stands apart from its addresses; write prefixes like 192.0.2.0/24", lines[cell.name]
            )
