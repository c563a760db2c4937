"""The sockets that the machine's filter leaves to other filters. filters/stock/openings.h does the same."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from ..addresses.ports import SLOTS
from ..kernel import cgroups, diag
from ..kernel.bpf import Map
from . import layouts

EVERY_SLOT = (1 << SLOTS) - 1


class Opening(NamedTuple):
    filter: int  # Its id.
    slots: int  # As bits.
    only_root: bool = False  # It holds for root's sockets alone.


def key_of(number: int) -> bytes:
    return number.to_bytes(8, "little")


def _from_fields(maps: Mapping[str, Map], key: bytes, value: bytes) -> Opening:
    fields = layouts.Opening.from_buffer_copy(value)
    slots = EVERY_SLOT if fields.extent == layouts.ALL_PORTS else 0
    if fields.extent == layouts.SOME_PORTS:
        slots = int.from_bytes(maps["open_slots"].get(key) or b"", "little")
    return Opening(fields.filter, slots, bool(fields.only_root))


class Opened:
    def __init__(self, openings: dict[int, Opening]) -> None:
        """A key is the id of a cgroup, or a socket's cookie with layouts.BY_COOKIE."""
        self.openings = openings

    @classmethod
    def read(cls, maps: Mapping[str, Map]) -> Opened:
        stored = maps["openings"].items().items()
        return cls({int.from_bytes(key, "little"): _from_fields(maps, key, value) for key, value in stored})

    @cached_property
    def paths(self) -> dict[int, str]:
        """Of all cgroups, by id."""
        return cgroups.paths_by_id(cgroups.mount_point())

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {path: number for number, path in self.paths.items()}

    def unit_at(self, cgroup: int) -> str:
        """The system's unit that a cgroup is in. A user's own units are all in one such."""
        parts = self.paths.get(cgroup, "").split("/")
        return next((part for part in parts if part.endswith((".service", ".socket", ".scope"))), "")

    def unit_of(self, entry: diag.Entry) -> str:
        return self.unit_at(entry.cgroup)

    def _keys(self, entry: diag.Entry) -> Iterator[int]:
        yield entry.cgroup
        path = self.paths.get(entry.cgroup, "/")
        while (path := os.path.dirname(path)) in self._ids:
            yield self._ids[path]
        yield entry.cookie | layouts.BY_COOKIE

    def by(self, entry: diag.Entry) -> int:
        """The id of the filter that opens a socket, or 0."""
        for opening in filter(None, map(self.openings.get, self._keys(entry))):
            if opening.slots >> entry.slot & 1 and not (opening.only_root and entry.uid):
                return opening.filter
        return 0

    def on_slot(self, slot: int) -> set[int]:
        """The filters that open the listeners on a port. It is empty unless each one that others can reach has one."""
        found = diag.listeners(port=slot % 65536) if slot % 65536 else []
        numbers = {self.by(each) for each in found if each.slot == slot and each.is_unconnected and each.is_exposed}
        return set() if 0 in numbers else numbers
