"""A set's addresses, from its file, its lists and the stored copies. Nothing here touches the network."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ...errors import Error, printable
from .. import lists
from ..lists import AddressList
from ..prefixes import MAX_ENTRIES, Prefix, codes_of, parse_prefix, parse_prefixes
from . import health, store
from .definition import Definition, Source, read_definition
from .headers import HARMLESS
from .health import age

ListReader = Callable[..., AddressList]  # Like lists.read_list().


class NeverFetched(Error):
    def __init__(self, name: str, source: Source, cause: str) -> None:
        super().__init__(f"@{name}: {source} {cause}; run `alfwrapper update {name}`")
        self.name = name


class _Part(NamedTuple):
    """What one source contributes."""

    source: Source
    codes: dict[int, list[int]]
    entries: AddressList | None = None
    path: str = ""


class AddressSet:
    """The entries of all of a set's sources, as Prefix.code by IP version, unsorted and with duplicates."""

    def __init__(self, definition: Definition) -> None:
        self.name = definition.name
        self.codes: dict[int, list[int]] = {4: [], 6: []}
        # Only for rules that deny: a feed's revoked rows, and the last addresses of names that no longer resolve.
        self.lapsed: list[Prefix] = []
        self.warnings = list(definition.warnings)
        self.doubts = list(definition.doubts)
        self.verdicts: dict[str, str] = {}  # For "allow" and "deny": a source whose rows carry that verdict.
        self.files = [definition.path]  # A change to any of these needs a reload.
        self.description: list[str] = []  # A line for each source.
        self.refreshes = bool(definition.fetched_sources)  # Whether it needs the timer.
        self.definition = definition
        self._parts: list[_Part] = []

    def __len__(self) -> int:
        return len(self.codes[4]) + len(self.codes[6])

    @property
    def codes_to_deny(self) -> dict[int, list[int]]:
        """For a rule that denies. A name that stops resolving must not let its last addresses in."""
        if not self.lapsed:
            return self.codes
        return {version: self.codes[version] + codes for version, codes in codes_of(self.lapsed).items()}

    @property
    def sizes(self) -> list[tuple[Source, int]]:
        return [(part.source, len(part.codes[4]) + len(part.codes[6])) for part in self._parts]

    def locate(self, prefix: Prefix) -> str:
        """Which source lists this prefix, or else the longest one around it. It is empty if none does."""
        around = prefix.codes_around()
        found = [
            (code & 0xFF, part) for part in self._parts for code in around.intersection(part.codes[prefix.version])
        ]
        if not found:
            return "a revoked row, or a Host= name that no longer resolves" if prefix in self.lapsed else ""
        length, part = max(found, key=lambda pair: pair[0])
        line = part.entries.line_of(prefix.widened(length)) if part.entries else None
        if part.source.key == "File":
            return printable(f"{part.path}:{line}" if line else part.path)
        if part.source.key == "Address":
            return printable(part.source.place)
        if part.source.key == "URL":
            return printable(f"{part.source}, stored in {part.path}:{line}")
        return printable(f"{part.source} at {part.source.place}")

    def _add(self, part: _Part, label: str, *details: str) -> None:
        self._parts.append(part)
        for version, codes in part.codes.items():
            self.codes[version] += codes
        if part.entries and part.entries.verdict:
            self.verdicts.setdefault(part.entries.verdict, str(part.source))
        if part.path:
            self.files.append(part.path)
        count = len(part.codes[4]) + len(part.codes[6])
        facts = [f"{count:,} {'entry' if count == 1 else 'entries'}", *filter(None, details)]
        self.description.append(printable(f"@{self.name}: {label}: {'; '.join(facts)}"))

    def add_addresses(self, source: Source) -> None:
        found = parse_prefixes(
            source.value,
            lambda warning: self.warnings.append(f"{source.place}: {warning}"),
            lambda doubt: self.doubts.append(f"{source.place}: {doubt}"),
        )
        self._add(_Part(source, codes_of(found)), f"Address= at {source.place}")

    def add_file(self, source: Source, limit: int, read_list: ListReader) -> None:
        try:
            entries = read_list(
                source.value, limit, select=source.select, match=source.match, may_be_empty=source.may_be_empty
            )
        except Error as error:
            raise Error(f"{source.place}: {error}") from None
        self.warnings += entries.warnings
        self._add(_Part(source, entries.codes, entries, source.value), str(source), entries.description)

    def add_stored(self, source: Source, limit: int) -> None:
        stored = store.newest(self.definition, source)
        state, copy = stored.state, stored.copy()
        if copy is None:
            stored.require_known_version()
            cause = f"has a damaged copy in {stored.path}" if stored.exists else "was never fetched"
            raise NeverFetched(self.name, source, cause)
        entries = copy.entries(stored.path, limit)
        self.lapsed += (parse_prefix(text)[0] for text in copy.lapsed)
        details = [f"updated {age(state.succeeded)} ago" if state.succeeded else "", state.form]
        if state.data_date:
            made = time.strftime("%Y-%m-%d", time.gmtime(state.data_date))
            details.append(f"data of {made}, {age(state.data_date)} old, by {state.credit}")
        if problem := health.source_problem(self.definition, source):
            self.warnings.append(printable(f"@{self.name}: {source}: {problem}"))
        self._add(_Part(source, entries.codes, entries, stored.path), str(source), *details)


def _shows_a_secret(definition: Definition) -> bool:
    with suppress(OSError):
        if any(name.lower() not in HARMLESS for source in definition.sources for name, _ in source.headers):
            return bool(os.stat(definition.path).st_mode & 0o004)
    return False


def read_set(
    name: str, limit: int = MAX_ENTRIES, read_list: ListReader = lists.read_list, definition: Definition | None = None
) -> AddressSet:
    """Read a set of at most `limit` entries, or raise Error. Its File= lists are read through `read_list`.

    With a `definition`, the set's file is not read.
    """
    definition = definition or read_definition(name)
    result = AddressSet(definition)
    if _shows_a_secret(definition):
        fix = "if it holds a secret, move it to a file with mode 600, and name that in HeaderFile="
        result.warnings.append(f"{definition.path}: every user can read Header= here; {fix}")
    for source in definition.sources:
        if source.key == "Address":
            result.add_addresses(source)
        elif source.key == "File":
            result.add_file(source, limit - len(result), read_list)
        else:
            result.add_stored(source, limit - len(result))
        if len(result) > limit:
            raise Error(f"{source.place}: the rules hold more than {MAX_ENTRIES:,} entries; use fewer or shorter lists")
    return result
