"""JSON and YAML lists, with the addresses at any depth. An object is a tuple of pairs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from . import bulk, documents
from .entries import AddressList, Refusal, shown
from .records import Records
from .values import MASK_LIKE, is_address, looks_like_address, not_an_address
from .words import BRIEF, Cell, Marks, marks_of, marks_under, role_of

CHUNK = 2000
ERROR_REPLY = "this is an error reply, not an address list; check the download"
FAILURES = [("success", False), ("ok", False), ("status", "error"), ("status", "fail")]
MENTIONED = "holds an address that may not belong to the list; remove it, or pick the entries with Select= in a set"


def read_objects(text: str, entries: AddressList, select: str, is_yaml: bool) -> None:
    source = documents.yaml_as_json(text) if is_yaml else text
    values = documents.parse(source, json.JSONDecoder() if select else documents.DECODER)
    root = values[0] if len(values) == 1 else values
    if not isinstance(root, list) and (dict(root).get("error") or any(map(dict(root).items().__contains__, FAILURES))):
        raise Refusal(ERROR_REPLY)
    entries.form = "YAML" if is_yaml else "JSON, a document per line" if values[1:] else "JSON"
    if select:
        entries.selection, root = f"Select={select}", documents.parse(documents.selected(values, select))[0]
    walk = Walk(entries)
    entries.to_line = partial(_line_of, "" if select else text, walk.spots)
    try:
        walk.visit(root, Cell("the array"), _comment_marks(text) if is_yaml and not select else {})
        walk.records.finish()
    except Refusal as refusal:
        raise refusal.at(walk.count) from None
    # A reply that has only a message must not pass for an empty list.
    nothing = r'\[\]|\{\}|""' if is_yaml else r"\[\s*\]|\{\s*\}"
    if not entries and (root if select else not re.search(nothing, source)):
        raise Refusal(f"{entries.selection or 'the file'} lists no addresses, and gives no empty array; check it")


def _comment_marks(text: str) -> Marks:
    """The YAML parser drops comments, so those beside or right above a value count for the whole file."""
    marks = marks_of(Cell("a comment", "comment", own) for own in re.findall(r"(?m)^ *[^#\s].*? # *(.*)", text))
    for row in filter(BRIEF.fullmatch, re.findall(r"(?m)^ *(#.{0,200})\n+(?= *[^#\s])", text)):
        marks.update(marks_under(row, True))
    return marks


def _line_of(text: str, spots: list[str], number: int) -> int:
    """The parser keeps no positions, so this is the first line that has the value of a spot."""
    spot = "\n".join(spots).split("\n")[number - 1][:200] if number and text else ""
    found = spot and re.search(r"(?<![\w.:/])" + re.escape(spot).replace("/", r"\\?/") + r"(?![\w./]|:\w)", text)
    return text.count("\n", 0, found.start()) + 1 if found else 0


def _text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else str(value).lower()


def _holds_address(value: Any) -> bool:
    return any(map(_holds_address, value)) if isinstance(value, (tuple, list)) else is_address(_text(value))


def _cells(head: Cell, value: Any) -> Iterator[Cell]:
    """A plain value, or all those inside a value that holds no address."""
    if isinstance(value, list):
        yield from (cell for item in value for cell in _cells(head, item))
    elif isinstance(value, tuple):
        yield from [head._replace(text="{...}")] if value and head.role == "exception" else []
        for name, item in value:
            role = role_of(name)  # The length in "packet": {"length": 20} is not that of the address.
            is_foreign = role in ("length", "address") and head.role not in ("address", "extent")
            yield from _cells(Cell(shown(name), {"length": "extent"}.get(role, "note") if is_foreign else role), item)
    else:  # Programs write many flags that say nothing about whether an entry counts.
        yield Cell(head.name, "note" if isinstance(value, bool) and head.role == "unknown" else head.role, _text(value))


class Walk:
    """A visit says what it found: a "list", a "record" with addresses of its own, a "wrapped" record, or nothing."""

    def __init__(self, entries: AddressList) -> None:
        self.records = Records(entries)
        self.spots: list[str] = []  # A value of each record that was read, one on each line.
        self.count = 0
        self._address_keys: set[str] = set()

    def _spot(self, text: str) -> int:
        self.spots.append(text.partition("\n")[0])
        self.count += 1
        return self.count

    def _read(self, cells: list[Cell], marks: Marks) -> list[Cell]:
        spot = next((cell.text for cell in cells if looks_like_address(cell.text)), cells[0].text if cells else "")
        return self.records.read(cells, self._spot(spot), marks)

    def visit(self, value: Any, key: Cell, marks: Marks) -> str:
        if isinstance(value, tuple):
            return self._object(value, [], marks)
        kinds = set()
        for chunk in (value[start : start + CHUNK] for start in range(0, len(value), CHUNK)):
            if len(chunk) > 2 and self._read_in_bulk(chunk, key, marks):
                kinds.add("record")
                continue
            for item in chunk:
                if isinstance(item, tuple) or (isinstance(item, list) and {tuple, list} & set(map(type, item))):
                    kinds.add(self.visit(item, key, marks))
                elif item != [] and _text(item):  # An array within an array is a row of a table with no header.
                    row = enumerate(item, 1) if isinstance(item, list) else [(0, item)]
                    cells = [Cell(f"item {i}" if i else key.name, text=_text(each)) for i, each in row]
                    if not self._read(cells, marks):
                        raise not_an_address(cells[0].text)
                if {"record", "wrapped"} <= kinds:
                    raise Refusal(f"an object in {key.name} has no address of its own, but one inside it {MENTIONED}")
        pair = len(value) == 2 and all(isinstance(item, str) and re.fullmatch(r" *[^ /-]+ *", item) for item in value)
        if pair and ("range" in key.name.lower() or MASK_LIKE.fullmatch(value[1])):
            raise Refusal(f"{key.name} may be one range or two addresses; join a range with a dash, or add /32")
        return "list"

    def _object(self, pairs: tuple[tuple[str, Any], ...], cells: list[Cell], marks: Marks) -> str:
        keyed, nested = [], []
        for name, value in pairs:
            if name.lower() in ("error", "errors") and value:
                raise Refusal(ERROR_REPLY)
            if is_address(name):
                keyed.append((name, value))
            elif isinstance(value, (tuple, list)) and _holds_address(value):
                nested.append((Cell(shown(name), role_of(name), name), value))
            else:
                cells += _cells(Cell(shown(name), role_of(name)), value)
        found = self._read(cells, marks)
        self._address_keys.update(cell.name for cell in found)
        for cell in [] if found else filter(lambda cell: cell.text, cells):
            self.records.entries.ignored[cell.name] = None
            is_total = cell.text.isdigit() and len(cell.text) < 8  # As in "prefixes": 120.
            if not is_total and (cell.role == "address" or cell.name in self._address_keys):
                raise not_an_address(cell.text).at(self._spot(cell.text))
            if cell.role == "length" and (nested or keyed):
                raise Refusal(f"{cell.name} stands apart from its addresses; write prefixes instead")
        if found and (keyed or (nested and found[0].role != "address")):
            raise Refusal(f"{found[0].name} {MENTIONED}")
        if nested or keyed:  # An object's plain values speak for all the addresses in it.
            marks = {**marks, **marks_of(cell for cell in cells if cell not in found[:9])}
        for name, value in keyed:
            inside = value if isinstance(value, tuple) else (("value", value or _text(value)),)
            self._object(inside, [Cell("the keys", "address", name)], marks)
        has_own, kinds = bool(keyed) or any(key.role == "address" for key, _ in nested), {}
        for key, value in nested:
            is_array = isinstance(value, list)
            if found:  # Only more of the record's own addresses, as in {"ipv4": "...", "ipv6": [...]}.
                is_part = key.role == "address" and is_array and tuple not in map(type, value)
            else:
                is_part = is_array or not has_own or key.role == "address" or bool(marks_under(key.text))
            if not is_part or key.role in ("start", "end", "length", "note", "verdict"):
                raise Refusal(f"{key.name} {MENTIONED}", self._spot(key.text))
            own = {"off": key._replace(name="the key")} if key.role == "exception" else marks_under(key.text)
            kinds[self.visit(value, key, {**marks, **own})] = key
        if "list" in kinds and (lone := kinds.get("record") or kinds.get("wrapped")):
            raise Refusal(f"{lone.name} {MENTIONED}", self._spot(lone.text))
        return "record" if found else "list" if keyed or "list" in kinds else "wrapped" if kinds else ""

    def _read_in_bulk(self, items: list[Any], key: Cell, marks: Marks) -> bool:
        """Read strings, or objects that have the same keys, as a table."""
        heads, columns = [Cell(key.name)], [items]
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
        heads = [next(_cells(head, True)) if own == {bool} else head for head, own in zip(heads, types)]
        columns = [column if own == {str} else list(map(_text, column)) for column, own in zip(columns, types)]
        numbers = range(self.count + 1, self.count + len(items) + 1)
        if not bulk.read_table(self.records, heads, columns, numbers, marks, ()):
            return False
        first = next(i for i, column in enumerate(columns) if looks_like_address(column[0]))
        self.spots.append("\n".join(columns[first]))
        self.count += len(items)
        self._address_keys.update([heads[first].name] if isinstance(items[0], tuple) else [])
        return True
