"""systemd's file syntax, and our section in it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

from ..addresses.ports import Ports
from ..errors import Error
from ..files.ini import BLANK, Line, effective, logical_lines
from ..files.storage import LaterVersion
from ..rules.model import Setting
from ..rules.table import RULES

SECTION = "X-Alfwrapper"
TARGET = re.compile(r"(?i)\s*\[\s*target\s([^\]]*)\]\s*(?:[#;].*)?")  # In a rules file, as `show` prints it.
_KEYS = {key.lower(): key for key in RULES}


def format_of(text: str) -> int:
    """Of a file that `protect` has written."""
    found = re.search(r"(?m)^# Format ([0-9]{1,9})\s*$", text)
    return int(found[1]) if found else 1


def require_format(text: str, path: str, latest: int) -> None:
    if (found := format_of(text)) > latest:
        raise LaterVersion(path, found)


def section_for(ports: str) -> str:
    """The name of the section for these ports, or of the plain one. The same ports always give the same name."""
    return f"{SECTION} {Ports.parse(ports)}" if ports else SECTION


def is_ours(section: str) -> bool:
    return section.partition(" ")[0] == SECTION


def rule_lines(lines: Sequence[Line]) -> list[Line]:
    """The rules in force, section by section. An empty value clears a key within its own section."""
    sections = dict.fromkeys(line.section for line in lines if is_ours(line.section))
    return [line for section in sections for line in effective(lines, section)]


def settings(lines: Sequence[Line], expand: Callable[[Line], str] = lambda line: line.value) -> list[Setting]:
    """The rules in force, and then the headers and empty values, which tell where a rule may have been lost."""
    return [
        Setting(line.key, expand(line), line.place, os.path.dirname(line.path), line.section.partition(" ")[2])
        for line in (*rule_lines(lines), *(each for each in lines if is_ours(each.section) and not each.value))
    ]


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


def _section(header: str) -> str:
    if not header.endswith("]"):
        raise ValueError(f"{header[:100]}: a section header stands alone on its line, and ends with ]")
    name, _, ports = " ".join(header[1:-1].split()).partition(" ")
    if name.lower() == SECTION.lower():
        try:
            return section_for(ports)
        except ValueError as error:
            raise ValueError(f"{header[:100]}: {error}; write it like [{SECTION} 8080 9090:udp]") from None
    if _resembles_ours(header[1:-1]):
        raise ValueError(f"unknown section {header[:100]}; did you mean [{SECTION}]?")
    return header[1:-1]


def _rule(line: str, without_comment: str, folder: str) -> tuple[str, str]:
    given, equals, value = (part.strip(BLANK) for part in without_comment.partition("="))
    if not equals:
        raise ValueError("write KEY=VALUE, or end the line before with a backslash")
    if not (key := _KEYS.get(given.lower())):
        raise ValueError(_unknown_key(given))
    whole = line.partition("=")[2].strip(BLANK)
    if RULES[key].is_path and whole != value and os.path.lexists(os.path.join(folder, whole)):
        return key, whole
    if re.match(r"\s*;\s*[0-9A-Fa-f]*[.:][0-9A-Fa-f:]", whole.removeprefix(value)):
        raise ValueError("a semicolon starts a comment; separate values with commas, or start the comment with #")
    is_quoted = len(value) > 2 and value[0] in "\"'" and value.find(value[0], 1) == len(value) - 1
    return key, value[1:-1] if is_quoted else value


def parse(
    text: str, path: str, section: str = "", faults: list[Error] | None = None, first_line: int = 1
) -> list[Line]:
    """`section` holds for lines before the first header. Each header of ours is a line with no key.

    Whatever could lose a rule in silence is an error. It is added to `faults` if those are given, and else raised.
    """
    lines: list[Line] = []
    is_unit, has_target = not section, False
    whole, cut = (logical_lines(text, trailing_comments, first_line) for trailing_comments in (False, True))
    for (number, line), (_, without_comment) in zip(whole, cut):
        key, equals, value = (part.strip(BLANK) for part in line.partition("="))
        try:
            if not is_unit and TARGET.fullmatch(line):
                if has_target or lines:
                    raise ValueError("this file has the rules of several targets; give it to `protect --rules` alone")
                section, has_target = SECTION, True
            elif line.startswith("["):
                section = _section(line if is_unit else without_comment)  # systemd refuses a comment there.
                lines += [Line(section, "", "", path, number)] if is_ours(section) else []
            elif is_ours(section) and without_comment:
                lines.append(Line(section, *_rule(line, without_comment, os.path.dirname(path)), path, number))
            elif key.lower() in _KEYS and not section.startswith("X-"):
                raise ValueError(f"{key}= does nothing here; put it under [{SECTION}]")
            elif equals:
                lines.append(Line(section, key, value, path, number))
        except ValueError as error:
            if faults is None:
                raise Error(f"{path}:{number}: {error}") from None
            faults.append(Error(f"{path}:{number}: {error}"))
    return lines
