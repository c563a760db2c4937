"""A running filter's rules with the newest copies of what its sets fetch. Edits that nobody has reloaded stay out."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..enforce.metadata import Metadata
from ..errors import Error
from ..rules.files import FileReader, list_identity, stamp_of
from ..rules.model import Policy
from ..systemd.origin import RULES_STAMP, stamp_rules

if TYPE_CHECKING:
    from ..addresses.lists import AddressList
    from ..addresses.sets import AddressSet
    from ..addresses.sets.definition import Definition
    from ..knock.keys import Key


def _unreloaded(what: str) -> Error:
    return Error(f"{what} has changed since it was loaded; check it, and run `alfwrapper reload --all`")


class _Reader(FileReader):
    """It keeps the old stamps, so that `status` goes on reporting the edits."""

    def __init__(self, known: Metadata) -> None:
        super().__init__(known.stamps, known.reading.purpose)
        self._known, self.problems = known, [*known.problems]
        self.stamps = {path: stamp for path, stamp in known.stamps.items() if path == RULES_STAMP}
        self._fetched: set[str] = set()

    def stamp(self, path: str) -> None:
        if (path := os.path.abspath(path)) in self._known.stamps and path not in self._fetched:
            self.stamps[path] = self._known.stamps[path]
        else:
            super().stamp(path)

    def _require_unchanged(self, path: str) -> None:
        self.stamp(path)
        if self.stamps.get(os.path.abspath(path)) != stamp_of(path):
            raise _unreloaded(path)

    def read_list(self, path: str, limit: int, denies: bool, **how: Any) -> AddressList:
        identity = list_identity(path, how)
        try:
            self._require_unchanged(path)
            return super().read_list(path, limit, denies, **how)
        except Error:
            if repr(identity) not in self._known.lists:
                raise
        return self.use_copy(identity, self._known.lists[repr(identity)], self._known.reading.sizes.get(identity[0]))

    def read_set(self, name: str, denies: bool, definition: Definition | None = None) -> AddressSet:
        found = super().read_set(name, denies, kept := self._known.reading.definition(name))
        if not kept:
            self._require_unchanged(found.definition.path)
        edited = {os.path.abspath(found.definition.path), *(identity[0] for identity in self.used)}
        self._fetched |= {*map(os.path.abspath, found.files)} - edited
        return found

    def read_key(self, path: str) -> Key | None:
        from ..knock import keys

        self._require_unchanged(path)
        try:
            return keys.read(path)
        except Error:
            return None  # It was left out when it was loaded.


def read(known: Metadata) -> Policy:
    settings = known.reading.settings or known.origin.settings()  # Version 1 of the details has none.
    if not known.reading.settings and stamp_rules(settings) != known.stamps.get(RULES_STAMP):
        raise _unreloaded("a rule")
    return known.origin.read(_Reader(known), {*known.reading.slots}, settings)
