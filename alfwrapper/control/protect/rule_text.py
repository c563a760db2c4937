"""Reads and writes the rules in a file that `protect` keeps, with the comments that the admin has put beside them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby, takewhile
from typing import NamedTuple

from ...errors import Error
from ...files import ini
from ...rules import table
from ...rules.model import Setting
from ...systemd import unit_syntax
from ...systemd.units import Unit

_OUR_COMMENTS = ("# Written by `alfwrapper", "# Format ")


class Entry(NamedTuple):
    """One rule line."""

    setting: Setting
    written: str  # The value as the file has it, with any specifiers.
    above: tuple[str, ...] = ()  # Comment lines.
    beside: str = ""  # A comment at the end of the line.

    def moved_to(self, ports: str) -> Entry:
        return self._replace(setting=self.setting._replace(ports=ports))


class Fault(NamedTuple):
    """A line that cannot be read, and which rules it was probably meant for."""

    error: Error
    ports: str | None  # None if there is no telling.
    is_outgoing: bool


def entry(setting: Setting, in_unit: bool) -> Entry:
    """A new line. Paths become absolute, since the file that it goes to is in another folder."""
    is_path = table.RULES[setting.key].is_path
    value = os.path.abspath(table.path_of(setting)) if is_path else " ".join(setting.value.split())
    if not value.isprintable() or value != value.strip() or value.endswith("\\"):
        raise Error(f"{table.quote(setting)}: a line of rules cannot hold this value; rename the file")
    return Entry(setting._replace(value=value), value.replace("%", "%%") if in_unit else value)


def _is_comment(row: str) -> bool:
    return row.lstrip().startswith(("#", ";")) and not row.startswith(_OUR_COMMENTS)


def _line_number(error: Error, path: str) -> int:
    return int(str(error).removeprefix(f"{path}:").partition(":")[0])


def _faults(rows: list[str], errors: dict[int, Error]) -> list[Fault]:
    """What stands under a misspelt header counts as faulty too, since the parser puts it in the section before."""
    found = []
    ports: str | None = ""
    header_error = None
    for number, row in ini.logical_lines("\n".join(rows)):
        if row.startswith("["):
            ports, header_error = None, errors.get(number)
            with suppress(ValueError):
                ports = unit_syntax.section_for(row.partition("]")[0].partition(" ")[2].strip()).partition(" ")[2]
        if row and (error := header_error or errors.get(number)):
            found.append(Fault(error, ports, bool(re.match(r"(?i)\W*c?on+e?c?t", row))))
    return found


def read(text: str, path: str, unit: Unit | None) -> tuple[list[Entry], list[Fault]]:
    """With a `unit`, the text is a drop-in of it. Without one, it is a rules file."""
    rows, raised = re.split(r"\r\n|\r|\n", text), list[Error]()
    lines = unit_syntax.parse(text, path, "" if unit else unit_syntax.SECTION, raised)
    errors = {_line_number(error, path): error for error in raised}
    headers = [number for number, row in enumerate(rows, 1) if row.lstrip().startswith("[")]
    lost = [range(start, stop) for start, stop in zip(headers, [*headers[1:], len(rows) + 1]) if start in errors]
    clearing = {(line.section, line.key): line for line in lines if line.key and not line.value}
    entries = []
    for line in (each for each in lines if each.key and unit_syntax.is_ours(each.section)):
        cleared_at = clearing.get((line.section, line.key))
        if (cleared_at and line.number < cleared_at.number) or any(line.number in span for span in lost):
            continue
        try:
            value = unit.expand(line) if unit else line.value
        except Error as error:
            errors[line.number] = error
            continue
        setting = Setting(line.key, value, line.place, os.path.dirname(path), line.section.partition(" ")[2])
        row = rows[line.number - 1].rstrip()
        comment = "" if row.endswith((line.value, "\\")) and line.value else row[len(ini.without_comment(row)) :]
        above = list(takewhile(_is_comment, (rows[at] for at in range(line.number - 2, -1, -1))))
        is_relative = table.RULES[line.key].is_path and value and not os.path.isabs(value)
        written = entry(setting, bool(unit)).written if is_relative else line.value
        entries.append(Entry(setting, written, (*reversed(above),), comment.rstrip("\\")))
    return entries, _faults(rows, errors) if errors else []


def _lines(each: Entry) -> str:
    return "".join(f"{row}\n" for row in (*each.above, f"{each.setting.key}={each.written}{each.beside}"))


def write(entries: Iterable[Entry]) -> str:
    """Each section comes after an empty line."""

    def section(each: Entry) -> str:
        return f"{unit_syntax.SECTION} {each.setting.ports}".strip()

    by_section = groupby(sorted(entries, key=section), section)
    return "".join(f"\n[{name}]\n{''.join(map(_lines, group))}" for name, group in by_section)
