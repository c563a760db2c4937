"""Joins a C file with what it includes, because BCC's map methods work only in the main file."""

from __future__ import annotations

import os
import re

from ...errors import Error
from ...files import shipped
from ...files.text import decode, read_bytes
from .headers import C_HEADERS

_MAX_BYTES = 4 << 20
_GENERATED = "/generated/layouts.h"
_EXAMPLES = ("subnets.c", "interfaces.c", "knocking.c", "dns.c", "wireguard.c")
_PUBLIC_HEADERS = ("alfwrapper.h", "alfwrapper_read.h")


def locate(path: str) -> str:
    """The shipped filters can be named from anywhere."""
    folder, name = os.path.split(path)
    if name in _EXAMPLES and not os.path.lexists(path) and folder in ("", "filters"):
        return os.path.join(shipped.folder("filters"), name)
    return path


class Source:
    """`text` is the joined source, and `origins` has the file and line that each of its lines came from."""

    def __init__(self, path: str, defines: dict[str, int], layouts: str = "") -> None:
        self.path, self._layouts = path, layouts
        self.origins = [(path, 1)] * len(defines)
        self._lines = [f"#define {name} {value}" for name, value in defines.items()]
        self._size = 0
        self._guards: dict[str, int] = {}
        self.self_contained = True
        self._join(path, ())
        self.text = "\n".join(self._lines) + "\n"

    def _add(self, line: str, path: str, number: int) -> None:
        self._lines.append(line)
        self.origins.append((path, number))

    def _read(self, path: str) -> list[str]:
        if path == _GENERATED:
            return self._layouts.split("\n")
        data = read_bytes(path, _MAX_BYTES, "a filter's C source")
        self._size += len(data)
        if self._size > _MAX_BYTES:
            raise Error(f"{path}: the filter's source is over 4 MiB; keep data in maps, and fill them with --set")
        text = decode(data)
        if "\0" in text:
            raise Error(f"{path}: this is a binary file; give the filter's C source")
        return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")

    def _join(self, path: str, including: tuple[str, ...]) -> None:
        lines = self._read(path)
        real = os.path.realpath(path)
        # An include may stand in a branch that is not taken, so only the preprocessor can skip a second one.
        once = "#pragma once" in map(str.strip, lines)
        if once:
            guard = f"ALF_ONCE_{self._guards.setdefault(real, len(self._guards))}"
            self._add(f"#ifndef {guard}", path, 1)
            self._add(f"#define {guard}", path, 1)
        commented = False
        for number, line in enumerate(lines, 1):
            directive = "" if commented else line.strip()
            if "/*" in line or commented:
                commented = _ends_in_comment(line, commented)
            target = self._included(directive, path) if "include" in directive else None
            if target and os.path.realpath(target) not in (*including, real):
                self._join(target, (*including, real))
            if target or directive == "#pragma once":
                line = "/*" if commented else ""
            # What follows the last line break is not a line of the file, but the compiler may report it as one.
            self._add(line, path, number - 1 if 1 < number == len(lines) and not line else number)
        if once:
            self._add("#endif", path, len(lines))

    def _included(self, directive: str, path: str) -> str | None:
        if not directive.startswith("#") or not (rest := directive[1:].lstrip()).startswith("include"):
            return None
        rest = rest[len("include") :].lstrip()
        name = rest[1:].partition('"' if rest[:1] == '"' else ">")[0]
        if name == "layouts.h" and self._layouts:
            return _GENERATED
        places = [os.path.dirname(path)] if rest[:1] == '"' or name.startswith("/") else []
        if name in _PUBLIC_HEADERS:
            places.append(shipped.folder("filters"))
        for place in places:
            if os.path.isfile(candidate := os.path.join(place, name)):
                return candidate
        comes_with_compiler = name in (*C_HEADERS, "stdarg.h") or name.startswith(("bcc/", "linux/", "uapi/", "asm/"))
        if not comes_with_compiler or ".." in name:
            self.self_contained = False
        return None

    def users_lines(self) -> list[str]:
        """The text without our own headers."""
        ours = {os.path.join(shipped.folder("filters"), name) for name in _PUBLIC_HEADERS}
        return [line for line, (path, _) in zip(self._lines, self.origins) if path not in ours]

    def numbered(self) -> str:
        """The same text with every line's number stated, which BCC's rewriting then cannot shift."""
        before = ["", *self._lines]
        return "".join(
            f"{line}\n" if before[at].rstrip().endswith("\\") else f"#line {at + 1}\n{line}\n"
            for at, line in enumerate(self._lines)
        )

    def place(self, line: int) -> str:
        path, number = self.origins[min(max(line, 1), len(self.origins)) - 1]
        return f"{path}:{number}"


def _ends_in_comment(line: str, commented: bool) -> bool:
    if '"' in line or "//" in line:
        line = re.sub(
            r'/\*.*?(?:\*/|$)|("(?:\\.|[^"\\])*"|//.*)',
            lambda m: "" if m[1] else m[0],
            f"/*{line}" if commented else line,
        )
        commented = False
    opened, closed = line.rfind("/*"), line.rfind("*/")
    return opened > closed or (commented and closed < 0)
