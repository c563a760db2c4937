"""systemd's file syntax, and our section in it."""

from __future__ import annotations

from difflib import SequenceMatcher, get_close_matches

from ..errors import Error
from ..parsing.ini import BLANK, Line, logical_lines
from ..rules.table import RULES

SECTION = "X-Alfwrapper"


def _resembles_ours(section: str) -> bool:
    letters = "".join(filter(str.isalpha, section[:100].lower()))
    close = SequenceMatcher(None, letters.removeprefix("x"), "alfwrapper").ratio() >= 0.85
    return close or "alfwrap" in letters or letters in ("alf", "xalf")


def _unknown_key(key: str) -> str:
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
            if section != SECTION and _resembles_ours(section):
                raise Error(f"{place}: unknown section {line[:100]}; did you mean [{SECTION}]?")
        elif section == SECTION and line:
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
