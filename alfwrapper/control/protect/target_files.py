"""Rules files in which a [Target NAME] line stands before all the rules of each target, as `show` prints them."""

from __future__ import annotations

import re
import sys

from ...errors import Error
from ...files import ini
from ...rules import table
from ...rules.model import Setting
from ...systemd import unit_syntax
from . import target_names

_DISABLED = re.compile(r"(?i)\s*[#;]+\s*\[\s*target\s")


def header(name: str) -> str:
    return f"[Target {name}]"


def _name(text: str, place: str) -> str:
    try:
        if text.startswith(target_names.CONTAINER):
            return target_names.of_container(text.removeprefix(target_names.CONTAINER).strip())
        if target_names.is_unit(text) and not re.fullmatch(r"(?a)\w[\w:.@\\-]*\.(service|socket)", text):
            raise ValueError("a target is a unit's full name such as ssh.service, machine, or container:NAME")
    except ValueError as error:
        raise Error(f"{place}: {header(text[:100])}: {error}") from None
    return text


def _settings(rows: list[str], first: int, path: str, is_target: bool) -> list[Setting]:
    """The rows start at line `first`. If a target's line is lost, its rules must not go to the target before it."""
    parsed = unit_syntax.parse("\n".join(rows), path, unit_syntax.SECTION, first_line=first)
    disabled = next((number for number, row in enumerate(rows, first) if _DISABLED.match(row)), None)
    for number, row in enumerate(rows, first) if is_target else ():
        if row.lstrip().startswith("[") and unit_syntax.SECTION.lower() not in row.lower():
            raise Error(f"{path}:{number}: {row.strip()[:100]}: write [Target NAME] or [{unit_syntax.SECTION}]")
    seen = set()
    for line in parsed:
        if not unit_syntax.is_ours(line.section) and line.key in table.RULES:
            raise Error(f"{line.place}: {line.key}= does nothing here; put it under [{unit_syntax.SECTION}]")
        if is_target and disabled and line.number > disabled:
            raise Error(f"{path}:{disabled}: this target is commented out, but its rules are not; do both or neither")
        if is_target and not line.key and line.section in seen:
            raise Error(f"{line.place}: the target has this section already; join the two, or add a [Target] line")
        seen.add(line.section)
    return unit_syntax.settings(parsed)


def _text(path: str) -> str:
    """`protect` writes the rules down, so unlike other commands it can take them from a pipe."""
    return ini.text_of(sys.stdin.buffer.read(ini.MAX_BYTES + 1), path) if path == "/dev/stdin" else ini.read_text(path)


def read(path: str) -> dict[str, list[Setting]]:
    """The rules by target. A file that names no target has them under the empty name."""
    rows = re.split(r"\r\n|\r|\n", _text(path))
    starts = {at: found[1] for at, row in enumerate(rows) if (found := unit_syntax.TARGET.fullmatch(row))}
    leading = _settings(rows[: min(starts, default=len(rows))], 1, path, is_target=False)
    if not starts:
        if all(each.is_gap for each in leading):
            raise Error(f"{path}:1: no rules; add [{unit_syntax.SECTION}] with a line like Allow=localhost")
        return {"": leading}
    for setting in leading:
        raise Error(f"{setting.place}: this is for no target; put a line like {header('ssh.service')} before it")
    targets: dict[str, list[Setting]] = {}
    for (at, text), end in zip(starts.items(), [*list(starts)[1:], len(rows)]):
        name, place = _name(text.strip(), f"{path}:{at + 1}"), f"{path}:{at + 1}"
        if name in targets:
            raise Error(f"{place}: {header(name)} stands twice; join the two")
        targets[name] = _settings(rows[at + 1 : end], at + 2, path, is_target=True)
        has_rules = not all(each.is_gap for each in targets[name])
        if has_rules and name == target_names.CONTAINERS:
            raise Error(f"{place}: this takes the rules from labels; give these to one, with [Target container:NAME]")
        if not has_rules and name not in (target_names.MACHINE, target_names.CONTAINERS):
            raise Error(f"{place}: {name} has no rules; add a line like Allow=localhost, or remove this one")
    return targets
