"""The result of reading a list: its entries, or a refusal."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from itertools import compress

from ...errors import printable
from ..prefixes import MAX_ENTRIES, Prefix

HOST_BITS = "host bits are set and were masked"


class Refusal(Exception):
    """The message is "cause; fix". Line 0 stands for the whole file, or for a line that the caller knows."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line

    def at(self, line: int) -> Refusal:
        self.line = self.line or line
        return self


class Ended(Refusal):
    """A row says that its entry was revoked, or has expired."""


def shown(text: str) -> str:
    """Foreign text, short enough for a message."""
    return f"'{text}'" if len(text) <= 80 else f"'{text[:77]}...'"


class AddressList:
    """The entries of one file, as Prefix.code by IP version, unsorted and with duplicates.

    line_of() goes by position, so sort a copy of `codes`, never the lists themselves.
    """

    def __init__(self, name: str, limit: int = MAX_ENTRIES) -> None:
        self.codes: dict[int, list[int]] = {4: [], 6: []}
        self.denies: bool | None = None  # Whether it is read for a deny rule, if that is known.
        self.ended: dict[int, list[int]] = {4: [], 6: []}  # What an allow list has left out as revoked or expired.
        self.forgives = False  # Whether a doubtful mark is passed over.
        self.has_expiry = False  # Whether the same text may give other entries later.
        self.form = "text"
        self.verdict = ""  # "allow" or "deny", if the rows carry one. Only such a rule may then use the list.
        self.verdict_cause = ""  # For messages: the first words that gave it.
        self.selection = ""  # The Select= or Match= line that was applied.
        self.used: dict[str, None] = {}  # The names of columns or keys, in order.
        self.ignored: dict[str, None] = {}
        self.to_line: Callable[[int], int] = int  # For JSON and YAML, lines are looked up on demand.
        self._lines = {4: array("I"), 6: array("I")}
        self._name = name
        self._limit = limit
        self._warnings: dict[str, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self.codes[4]) + len(self.codes[6])

    @property
    def description(self) -> str:
        """One line that says how the file was read."""
        parts = [f"{self.form}, through {self.selection}" if self.selection else self.form]
        for verb, names in ("used", [*self.used]), ("ignored", [n for n in self.ignored if n not in self.used]):
            if names:
                parts.append(f"{verb} {', '.join(names[:12])}{' and more' if names[12:] else ''}")
        return printable("; ".join(parts))

    @property
    def warnings(self) -> list[str]:
        return [
            printable(f"{self.place(self.to_line(line))}: {kind}" + (f" ({count:,} in this file)" if count else ""))
            for kind, (line, count) in self._warnings.items()
        ]

    def place(self, line: int) -> str:
        return f"{self._name}:{line}" if line else self._name

    def line_of(self, prefix: Prefix) -> int | None:
        """The first line that gave exactly this prefix. What Select= gave has no line."""
        lines = compress(self._lines[prefix.version], map(prefix.code.__eq__, self.codes[prefix.version]))
        return self.to_line(min(lines, default=0)) or None

    @property
    def room(self) -> int:
        return self._limit - len(self)

    def extend(self, version: int, codes: list[int], lines: Iterable[int]) -> None:
        if len(codes) > self.room:
            raise Refusal("the rules hold more than 5 million entries; merge neighbouring prefixes, or use fewer lists")
        self.codes[version] += codes
        self._lines[version].extend(lines)

    def warn(self, kind: str, line: int, count: int = 1) -> None:
        first, before = self._warnings.get(kind, (line, 0))
        self._warnings[kind] = min(first, line), before + count
