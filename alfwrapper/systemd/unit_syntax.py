"""systemd's file syntax, and our section in it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..addresses.ports import Ports
from ..errors import Error
from ..files.ini import BLANK, Line, effective, logical_lines
from ..rules.model import Setting
from ..rules.table import RULES

SECTION = "X-Alfwrapper"


def section_for(ports: str) -> str:
    """The name of the section for these ports, or of the plain one. The same ports always give the same name."""
    return f"{SECTION} {Ports.parse(ports)}" if ports else SECTION


def is_ours(section: str) -> bool:
    return section.partition(" ")[0] == SECTION


def rule_lines(lines: Sequence[Line]) -> list[Line]:
    """The rules in force, section by section. An empty value clears a key within its own section."""
    sections = dict.fromkeys(line.section for line in lines if is_ours(line.section))
    return [line for section in sections for line in effective(lines, section)]


def setting(line: Line, value: str) -> Setting:
    """`value` is the line's, with any specifiers expanded."""
    return Setting(line.key, value, line.place, os.path.dirname(line.path), line.section.partition(" ")[2])


def _resembles_ours(section: str) -> bool:
    if section in ("Unit", "Service", "Socket", "Install"):
        return False
    from difflib import SequenceMatcher

    letters = "".join(filter(str.isalpha, section[:100].lower()))
    close = SequenceMatcher(None, letters.removeprefix("x"), "alfwrapper").ratio() >= 0.85
    return close or "alfwrap" in letters or letters in ("alf", "xalf")


def _unknown_key(key: str) -> str:
    from difflib import get_close_matches

    spellings = {word.lower(): rule.key for rule in RULES.values() for word in (rule.key, rule.flag[2:])}
    likely = get_close_matches(key.lower().strip("-").removeprefix("ipaddress")[:100], spellings, 1, 0.5)
    fix = f"did you mean {spellings[likely[0]]}=?" if likely else f"the keys are {', '.join(RULES)}"
    return f"unknown key {key[:100]}=; {fix}"


def parse(text: str, path: str, section: str = "") -> list[Line]:
    """`section` holds for lines before the first header. Whatever could lose a rule in silence is an error."""
    lines = []
    for number, line in logical_lines(text):
        place = f"{path}:{number}"
        key, equals, value = (part.strip(BLANK) for part in line.partition("="))
        if line.startswith("["):
            if not line.endswith("]"):
                raise Error(f"{place}: {line[:100]}: a section header stands alone on its line, and ends with ]")
            section = line[1:-1]
            if section.startswith(f"{SECTION} ") and section[len(SECTION) :].strip():
                try:
                    section = section_for(section[len(SECTION) :])
                except ValueError as error:
                    raise Error(f"{place}: {line[:100]}: {error}; write it like [{SECTION} 8080 9090:udp]") from None
            elif section != SECTION and _resembles_ours(section):
                raise Error(f"{place}: unknown section {line[:100]}; did you mean [{SECTION}]?")
        elif is_ours(section) and line:
            if not equals:
                raise Error(f"{place}: write KEY=VALUE, or end the line before with a backslash")
            if key not in RULES:
                raise Error(f"{place}: {_unknown_key(key)}")
            if len(value) > 2 and value[0] in "\"'" and value.find(value[0], 1) == len(value) - 1:
                value = value[1:-1]
            lines.append(Line(section, key, value, path, number))
        elif key in RULES and not section.startswith("X-"):
            raise Error(f"{place}: {key}= does nothing here; put it under [{SECTION}]")
        elif equals:
            lines.append(Line(section, key, value, path, number))
    return lines
