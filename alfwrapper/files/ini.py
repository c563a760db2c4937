"""systemd's file syntax, which units, rules files and sets share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import Error
from .text import decode, read_bytes

MAX_BYTES = 4 << 20
BLANK = " \t\r\n"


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
    return text_of(read_bytes(path, MAX_BYTES, "a unit or a rules file"), path)


def text_of(data: bytes, path: str) -> str:
    if len(data) > MAX_BYTES:
        raise Error(f"{path}: over 4 MiB; put long lists in a file of their own, with AllowFile= or DenyFile=")
    if data.startswith(b"alfwrapper-key-"):
        raise Error(f"{path}:1: this is a key file; give it to --knock-key")
    if b"\0" in data or data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Error(f"{path}:1: this is UTF-16 or binary, which systemd cannot read; save it as UTF-8")
    return decode(data, "surrogateescape")


def logical_lines(text: str, trailing_comments: bool = False, first_line: int = 1) -> Iterator[tuple[int, str]]:
    """Logical lines, each with the number of its first. A comment line may stand inside a continuation.

    systemd knows no `trailing_comments`. Where they are taken off, each ends with its own line of the file.
    """
    parts: list[str] = []
    first = 0
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), first_line):
        if line.lstrip(BLANK).startswith(("#", ";")):
            continue
        first = first if parts else number
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        line = line[:-1] if continues else line
        parts.append(without_comment(line) if trailing_comments else line)
        if not continues:
            yield first, " ".join(parts).strip(BLANK)
            parts = []
    yield first, " ".join(parts).strip(BLANK)


def without_comment(value: str) -> str:
    """In our own sections and files, a `#` or `;` after a blank starts a comment, unless it stands in quotes."""
    for found in re.finditer(r""""[^"]*"|'[^']*'|(?<!\S)([#;])""", value):
        if found[1]:
            return value[: found.start()].rstrip(BLANK)
    return value


def effective(lines: Iterable[Line], section: str, *keys: str) -> list[Line]:
    """Repeated keys add up, and an empty value clears them. Keys that are given together clear each other."""
    chosen = [line for line in lines if line.section == section and (not keys or line.key in keys)]
    cleared = {"" if keys else line.key: at for at, line in enumerate(chosen) if not line.value}
    return [line for at, line in enumerate(chosen) if at > cleared.get("" if keys else line.key, -1)]
