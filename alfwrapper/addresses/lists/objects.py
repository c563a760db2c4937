"""JSON lists: one document, or one per line, with the addresses at any depth."""

from __future__ import annotations

import json
import re
from functools import partial
from itertools import chain, islice
from typing import Any

from ...files import shipped
from . import bulk
from .columns import Cell, Role, role_of, side_of
from .entries import AddressList, Refusal, UnknownForm, shown
from .records import VERDICT, Records, is_verdict, own_verdict
from .values import MASK_LIKE, looks_like_address, not_an_address

MAX_DEPTH = 32
MAX_VALUES = 10_000_000  # A parsed value takes up to 100 bytes, however short its text.
CHUNK = 2000
TOO_DEEP = f"the JSON nests more than {MAX_DEPTH} deep; convert it to a prefix per line"
ERROR_REPLY = "this is an error reply, not an address list; check the download"
FAILURES = [("success", False), ("ok", False), ("status", "error"), ("status", "fail")]
UNCLEAR = "holds an address that may or may not belong to the list; remove it"
NOT_SPACE = re.compile(r"\S")
# An object arrives as a tuple of pairs, which keeps repeated keys. Numbers stay text.
DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)


def read_json(text: str, entries: AddressList, select: str) -> None:
    documents = parse_documents(text, json.JSONDecoder() if select else DECODER)
    root = documents if documents[1:] else documents[0]
    if not isinstance(root, list) and (dict(root).get("error") or any(map(dict(root).items().__contains__, FAILURES))):
        raise Refusal(ERROR_REPLY)
    entries.form = "JSON, a document per line" if documents[1:] else "JSON"
    if select:
        entries.selection, text = f"Select={select}", _select(documents, select)
        root = parse_documents(text, DECODER)[0]
    entries.to_line = partial(_line_of_value, "" if select else text)
    walk = Walk(entries)
    try:
        walk.visit(root, Cell("the array"), 1)
        walk.records.finish()
    except Refusal as refusal:
        refusal.line = entries.to_line(refusal.line or walk.position)
        raise
    # A reply that has only a message must not pass for an empty list.
    if not entries and (root if select else not re.search(r"\[\s*\]|\{\s*\}", text)):
        raise Refusal(f"{entries.selection or 'the file'} lists no addresses, and gives no empty array; check it")


def parse_documents(text: str, decoder: json.JSONDecoder) -> list[Any]:
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise Refusal(f"the JSON holds more than {MAX_VALUES:,} values; convert it to a prefix per line")
    documents, end = [], 0
    try:
        while start := NOT_SPACE.search(text, end):
            if start[0] not in "[{":
                raise Refusal("text follows the JSON; remove it", text.count("\n", 0, start.start()) + 1)
            document, end = decoder.raw_decode(text, start.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        cut = error.msg.startswith("Unterminated") or not text[error.pos :].strip()
        cause = "is cut short; download it again" if cut else f"is broken at column {error.colno}; correct it"
        raise Refusal(f"the JSON {cause}", error.lineno) from None
    except (RecursionError, ValueError) as error:
        raise Refusal(TOO_DEEP if isinstance(error, RecursionError) else f"the JSON is broken: {error}") from None
    return documents


def _select(documents: list[Any], select: str) -> str:
    """What the expression gives for each document, as one JSON array."""
    jmespath = shipped.import_optional("jmespath", "python3-jmespath")
    try:
        results = list(map(jmespath.compile(select).search, documents))
        return json.dumps([item for result in results for item in (result if isinstance(result, list) else [result])])
    except (ValueError, TypeError, RecursionError) as error:
        raise Refusal(f"Select={select} fails: {str(error).splitlines()[0][:200].rstrip(':')}; correct it") from None


def _line_of_value(text: str, position: int) -> int:
    """The parser keeps no positions, so count keys and plain values from the start of the text."""
    values = islice(re.finditer(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\w.+-]+', text), position - 1, None) if position else ()
    return next((text.count("\n", 0, value.start()) + 1 for value in values), 0)


def _text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else str(value).lower()


class Walk:
    """Visits every value in the order of the text. Each method says whether it found addresses."""

    def __init__(self, entries: AddressList) -> None:
        self.records = Records(entries)
        self.position = 0  # How many keys and plain values have been passed.
        self._address_keys: set[str] = set()
        self._inner: list[Cell] = []  # Lengths and verdicts from nested values that hold no address.

    def visit(self, value: Any, key: Cell, depth: int) -> bool:
        """An object or an array. An array's plain items and rows must all hold addresses, or none."""
        if depth > MAX_DEPTH:
            raise Refusal(TOO_DEEP)
        if isinstance(value, tuple):
            return self._object(value, key, depth)
        found, stray = False, None
        for chunk in (value[start : start + CHUNK] for start in range(0, len(value), CHUNK)):
            found |= (in_bulk := len(chunk) > 2 and self._read_in_bulk(chunk, key))
            for item in [] if in_bulk else chunk:
                if isinstance(item, (tuple, list)):
                    is_row = isinstance(item, list) and not {tuple, list} & set(map(type, item))
                    if self._row([], item) if is_row else self.visit(item, key, depth + 1):
                        found = True
                    elif item and isinstance(item, list) and not stray:
                        stray = Refusal("this array holds no address, unlike the others; remove it", self.position)
                elif self.records.read([cell := self._cell(key.name, "unknown", item)], self.position):
                    found = True
                elif VERDICT.search(cell.text):
                    self._inner.append(cell)
                    stray = stray or own_verdict(shown(cell.text)).at(self.position)
                elif cell.text:
                    stray = stray or not_an_address(cell.text).at(self.position)
        if stray and (found or key.role == "address"):
            raise stray
        pair = len(value) == 2 and all(isinstance(item, str) and re.fullmatch(r" *[^ /-]+ *", item) for item in value)
        if found and pair and ("range" in key.name.lower() or MASK_LIKE.fullmatch(value[1])):
            raise Refusal(f"{key.name} may be one range or two addresses; join a range with a dash, or add /32")
        return found

    def _object(self, pairs: tuple[tuple[str, Any], ...], above: Cell, depth: int) -> bool:
        cells, nested = [above] if above.name == "the keys" else [], False
        outer, self._inner = self._inner, []
        for name, value in pairs:
            key = self._cell("the keys", "address", name)
            if looks_like_address(name):
                nested = self.visit(value, key, depth + 1) if isinstance(value, tuple) else self._row([key], value)
            elif name.lower() in ("error", "errors") and value:
                raise Refusal(ERROR_REPLY)
            elif isinstance(value, (tuple, list)):
                nested |= self._nested(value, key := Cell(shown(name), role_of(name), "[...]", self.position), depth)
                cells += [key] if value and key.role in ("exception", "verdict", "length") else []
            else:
                cells.append(self._cell(shown(name), role_of(name), value))
        cells, self._inner = cells + self._inner[:8], outer
        end, self.position = self.position, next((c.line for c in cells if looks_like_address(c.text)), self.position)
        found, self.position = self.records.read(cells, self.position), end
        self._address_keys.update(cell.name for cell in found)
        for cell in filter(lambda cell: cell.text, cells if nested or not found else []):
            self.records.entries.ignored[cell.name] = None
            verdict = cell.role != "note" and is_verdict(cell)
            total = cell.text.isdigit() and len(cell.text) < 8  # As in "prefixes": 120.
            if not found and not total and (cell.role == "address" or cell.name in self._address_keys):
                raise not_an_address(cell.text).at(cell.line)
            if not nested:
                self._inner += [cell] if verdict or cell.role == "length" else []
            elif cell.role == "unknown" and looks_like_address(cell.text):
                raise UnknownForm(f"{cell.name} {UNCLEAR}", cell.line)
            elif verdict:  # An object's plain values may speak for all the addresses nested in it.
                raise own_verdict(cell.name, UnknownForm if cell.role == "unknown" else Refusal).at(cell.line)
            elif cell.role == "length":
                raise Refusal(f"{cell.name} stands apart from its addresses; write prefixes instead", cell.line)
        return bool(found or nested)

    def _nested(self, value: Any, key: Cell, depth: int) -> bool:
        outer, known = self.records.within, len(self._inner)
        self.records.within = key.name if side_of(key.name) else outer
        found, self.records.within = self.visit(value, key, depth + 1), outer
        if not found:
            self.records.entries.ignored[key.name] = None
            for index, cell in enumerate(self._inner[known:], known):
                if cell.role == "length" and key.role not in ("address", "extent"):  # As in "packet": {"length": 20}.
                    self._inner[index] = cell._replace(text=f"{cell.text}, in a nested object")
        elif key.role in ("start", "end", "length"):
            raise Refusal(f"{key.name} holds more than a plain value; write ranges like 192.0.2.1-192.0.2.9", key.line)
        elif key.role in ("exception", "verdict", "note"):
            raise (UnknownForm(f"{key.name} {UNCLEAR}") if key.role == "note" else own_verdict(key.name)).at(key.line)
        return found

    def _row(self, key: list[Cell], value: Any) -> bool:
        """An array within an array, or the value of an address, is a row of a table with no header."""
        items = value if isinstance(value, list) else [value]
        if value is False or {tuple, list} & set(map(type, items)):
            raise Refusal(f"the value of {shown(key[0].text)} is not understood; list the addresses in an array")
        cells = [cell._replace(role="unknown") for cell in key]
        cells += [self._cell("the values" if key else f"item {i}", "unknown", item) for i, item in enumerate(items, 1)]
        return bool(self.records.read(cells, next((c.line for c in cells if looks_like_address(c.text)), 0)))

    def _cell(self, name: str, role: Role, value: Any) -> Cell:
        self.position += 1
        return Cell(name, role, _text(value), self.position)

    def _read_in_bulk(self, items: list[Any], key: Cell) -> bool:
        """Read strings, or objects that have the same keys, as a table."""
        heads, columns, width = [Cell(key.name)], [items], 1
        if set(map(type, items)) == {tuple} and items[0] and len(set(map(len, items))) == 1:
            values, width = list(chain.from_iterable(chain.from_iterable(items))), 2 * len(items[0])
            names = [name for index in range(0, width, 2) for name in set(values[index::width])]
            if len(names) * 2 > width or any(looks_like_address(name) or "error" in name.lower() for name in names):
                return False
            heads = [Cell(shown(name), role_of(name)) for name in names]
            columns = [values[index::width] for index in range(1, width, 2)]
        types = [set(map(type, column)) for column in columns]
        if any(own & {tuple, list} for own in types):
            return False
        columns = [column if own == {str} else list(map(_text, column)) for column, own in zip(columns, types)]
        first = next((i for i, column in enumerate(columns, 1) if looks_like_address(column[0])), 1)
        positions = range(self.position + min(2 * first, width), self.position + width * len(items) + 1, width)
        if done := bulk.read_table(self.records, heads, columns, positions):
            self.position += width * len(items)
            self._address_keys.update([heads[first - 1].name] if width > 1 else [])
        return done
