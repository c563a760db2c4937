"""What reading a list ends in: its entries, or a refusal."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from alfwrapper.errors import printable
from alfwrapper.parsing.prefixes import MAX_ENTRIES, Prefix

HOST_BITS = "host bits are set and were masked"


class Refusal(Exception):
    """The cause and the mend. Line 0 stands for the whole file, or for a line that the caller knows."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line

    def at(self, line: int) -> Refusal:
        self.line = self.line or line
        return self


def shown(text: str) -> str:
    """Foreign text, short enough for a message."""
    return f"'{text}'" if len(text) <= 80 else f"'{text[:77]}...'"


class AddressList:
    """The entries of one file, as Prefix.code by IP version, unsorted and with duplicates.

    line_of() goes by position, so sort a copy of `codes`, never the lists themselves.
    """

    def __init__(self, path: str, room: int = MAX_ENTRIES) -> None:
        self.codes: dict[int, list[int]] = {4: [], 6: []}
        self.description = ""  # One line that says how the file was read.
        self._lines = {4: array("I"), 6: array("I")}
        self._path = path
        self._room = room
        self._noted: dict[str, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self.codes[4]) + len(self.codes[6])

    @property
    def warnings(self) -> list[str]:
        return [
            printable(f"{self._path}:{line}: {kind} ({count:,} in this file)")
            for kind, (line, count) in self._noted.items()
        ]

    def line_of(self, prefix: Prefix) -> int | None:
        """The first line that gave exactly this prefix."""
        try:
            return self._lines[prefix.version][self.codes[prefix.version].index(prefix.code)]
        except ValueError:
            return None

    def has_room(self, count: int) -> bool:
        return len(self) + count <= self._room

    def add(self, prefix: Prefix, line: int) -> None:
        self.need_room(1, line)
        self.codes[prefix.version].append(prefix.code)
        self._lines[prefix.version].append(line)

    def need_room(self, count: int, line: int) -> None:
        if not self.has_room(count):
            raise Refusal(
                f"the rules hold more than 5 million entries ({MAX_ENTRIES:,} is the limit); "
                "merge neighbouring prefixes, or use fewer lists",
                line,
            )

    def extend(self, version: int, codes: list[int], lines: Iterable[int]) -> None:
        """Add many at once. The caller has asked has_room()."""
        self.codes[version] += codes
        self._lines[version].extend(lines)

    def warn(self, kind: str, line: int, count: int = 1) -> None:
        first, before = self._noted.get(kind, (line, 0))
        self._noted[kind] = min(first, line), before + count
