"""systemd's file syntax, and our section in it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher, get_close_matches
from typing import NamedTuple

from ..errors import Error
from ..rules.table import RULES

SECTION = "X-Alfwrapper"
_MAX_BYTES = 4 << 20
_BLANK = " \t\r\n"


class Line(NamedTuple):
    section: str
    key: str
    value: str
    path: str
    number: int

    @property
    def place(self) -> str:
        return f"{self.path}:{self.number}"


def read_text(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if os.path.realpath(path) == os.devnull:  # Masked.
                return ""
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Error(f"{path}: not a regular file; give a unit or a rules file")
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}; give a unit or a rules file that you can read") from None
    if len(data) > _MAX_BYTES:
        raise Error(f"{path}: over 4 MiB; put long lists in a file of their own, with AllowFile= or DenyFile=")
    if data.startswith(b"alfwrapper-key-"):
        raise Error(f"{path}:1: this is a key file; give it to --knock-key")
    if b"\0" in data:
        raise Error(f"{path}:1: this is UTF-16 or binary, which systemd cannot read; save it as UTF-8")
    return data.decode("utf-8-sig", "surrogateescape")


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """Logical lines, each with the number of its first. A comment may stand inside a continuation."""
    parts: list[str] = []
    first = 0
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.lstrip(_BLANK).startswith(("#", ";")):
            continue
        first = first if parts else number
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        parts.append(line[:-1] + " " if continues else line)
        if not continues:
            yield first, "".join(parts).strip(_BLANK)
            parts = []
    yield first, "".join(parts).strip(_BLANK)


def _resembles_ours(section: str) -> bool:
    letters = "".join(filter(str.isalpha, section[:100].lower()))
    close = SequenceMatcher(None, letters.removeprefix("x"), "alfwrapper").ratio() >= 0.85
    return close or "alfwrap" in letters or letters in ("alf", "xalf")


def _unknown_key(key: str) -> str:
    spellings = {word.lower(): rule.key for rule in RULES.values() for word in (rule.key, rule.flag[2:])}
    likely = get_close_matches(key.lower().strip("-").removeprefix("ipaddress")[:100], spellings, 1, 0.5)
    mend = f"did you mean {spellings[likely[0]]}=?" if likely else f"the keys are {', '.join(RULES)}"
    return f"unknown key {key[:100]}=; {mend}"


def parse(text: str, path: str, section: str = "") -> list[Line]:
    """`section` holds for lines before the first header. Whatever could lose a rule in silence is an error."""
    lines = []
    for number, line in _joined(text):
        place = f"{path}:{number}"
        key, equals, value = (part.strip(_BLANK) for part in line.partition("="))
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


def effective(lines: Iterable[Line], section: str, *keys: str) -> list[Line]:
    """Repeated keys add up, and an empty value clears them. Keys that are given together clear each other."""
    kept: list[Line] = []
    for line in lines:
        if line.section != section or (keys and line.key not in keys):
            continue
        if line.value:
            kept.append(line)
        else:
            kept = [] if keys else [other for other in kept if other.key != line.key]
    return kept
