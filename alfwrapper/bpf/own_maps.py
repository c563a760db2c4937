"""The maps that a user's C filter declares, and the records that let us find and update them while it runs.

Three maps of ours are bound to such a filter.

own_types  A JSON document with a version: a digest of the source, and the id and C types of each map.
own_sets   The entries that came from Set=, as digests. A reload removes these, and leaves all others.
pause      Whether the filter is paused, and a digest of the Set= lines that are in force.
"""

from __future__ import annotations

import errno
import json
import struct
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

from ..errors import Error
from ..kernel import bpf
from . import c_values, layouts
from .compiler import Table
from .kernel_filter import KernelFilter
from .set_entries import ARRAYS, Entries, Entry

_VERSION = 1
# A trie, because unlike a hash it takes no memory while it is empty.
RECORD_SHAPE = bpf.Shape(bpf.LPM_TRIE, 28, 16, 1 << 24, bpf.NO_PREALLOC)


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


class OwnMap(NamedTuple):
    name: str
    table: Table
    map: bpf.Map

    def key_codec(self) -> c_values.Codec:
        return c_values.codec(self.table.key_type, self.map.shape.key_size)

    def value_codec(self) -> c_values.Codec:
        return c_values.codec(self.table.value_type, self.map.shape.value_size)

    def put(self, key: bytes, value: bytes) -> None:
        """Raises ValueError if the kernel refuses."""
        try:
            self.map.put(key, value)
        except OSError as error:
            if error.errno in (errno.E2BIG, errno.ENOSPC):
                raise ValueError(f"{self.name} holds {self.map.shape.entries} entries; enlarge it") from None
            raise ValueError(error.strerror) from None

    def remove(self, key: bytes) -> None:
        """An array's element cannot be removed, so it is set to zero."""
        if self.map.shape.type in ARRAYS:
            self.map.put(key, bytes(self.map.shape.value_size))
        else:
            self.map.delete(key)

    def exact(self, key: bytes) -> bytes | None:
        """A lookup in a trie would also find a shorter prefix."""
        return self.map.items().get(key) if self.map.shape.type == bpf.LPM_TRIE else self.map.get(key)

    def record_key(self, key: bytes) -> bytes:
        """The first 12 bytes are the same for all of a map's keys."""
        return struct.pack("=I8s16s", 192, _digest(self.name.encode()), _digest(key))


class Description(NamedTuple):
    source_digest: str
    tables: dict[str, Table]
    ids: dict[str, int]

    def fields(self) -> dict[str, object]:
        return {"version": _VERSION, **self._asdict()}

    @classmethod
    def read(cls, loaded: KernelFilter) -> Description:
        """Root reads what other users wrote, so nothing is assumed."""
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            fields = json.loads(loaded["own_types"].get(layouts.FIRST) or b"")
            if fields["version"] == _VERSION:
                tables = {name: Table(bpf.Shape(*shape), *types) for name, (shape, *types) in fields["tables"].items()}
                return cls(str(fields["source_digest"]), tables, {name: int(fields["ids"][name]) for name in tables})
        raise Error(f"{loaded.label.name} was loaded by another version of alfwrapper; restart it to see its maps")

    def open(self, loaded: KernelFilter) -> dict[str, OwnMap]:
        bound = {number for program in loaded.programs.values() for number in program.map_ids()}
        try:
            ids = {name: number for name, number in self.ids.items() if number in bound}
            return {name: OwnMap(name, self.tables[name], bpf.Map.by_id(number)) for name, number in ids.items()}
        except PermissionError:
            raise Error(
                f"{loaded.label.name}: opening a C filter's maps needs CAP_SYS_ADMIN; run this as root"
            ) from None


def find(loaded: KernelFilter) -> dict[str, OwnMap]:
    if not loaded.label.own_filter:
        raise Error(f"{loaded.label.name} has no C filter, so it has no maps of its own; see `alfwrapper status`")
    return Description.read(loaded).open(loaded)


def read_pause(pause: bpf.Map) -> tuple[bool, str]:
    state = layouts.Pause.from_buffer_copy(pause.get(layouts.FIRST))
    return bool(state.paused), bytes(state.digest).hex()


def write_pause(pause: bpf.Map, paused: bool, digest: str) -> None:
    pause.put(layouts.FIRST, bytes(layouts.Pause(paused=paused, digest=tuple(bytes.fromhex(digest)))))


def note_change(loaded: KernelFilter, own: OwnMap, key: bytes) -> None:
    """If the entry came from Set=, the next reload writes it again."""
    if loaded["own_sets"].get(own.record_key(key)) is not None:
        loaded["own_sets"].put(own.record_key(key), bytes(RECORD_SHAPE.value_size))


class Change(NamedTuple):
    own: OwnMap
    key: bytes
    entry: Entry | None  # None removes it.
    previous: bytes | None = None
    recorded: bytes | None = None


def plan(maps: dict[str, OwnMap], record: bpf.Map, entries: Entries, rewrite_all: bool) -> list[Change]:
    """What makes the entries that came from Set= equal to `entries`. Removals come first, to make room."""
    recorded = record.items()
    maps_recorded = {record_key[:12] for record_key in recorded}
    removals, writes = [], []
    for name, own in maps.items():
        if name not in entries and own.record_key(b"")[:12] not in maps_recorded:
            continue
        present, wanted = own.map.items(), entries.get(name, {})
        for key in present.keys() - wanted.keys():
            if digest := recorded.get(own.record_key(key)):
                removals.append(Change(own, key, None, present[key], digest))
        for key, entry in wanted.items():
            digest = recorded.get(own.record_key(key))
            if digest != _digest(entry.value) or rewrite_all or key not in present:
                writes.append(Change(own, key, entry, present.get(key), digest))
    return removals + writes


def apply(changes: list[Change], record: bpf.Map) -> None:
    """An entry is recorded before it is written and forgotten after it is removed. So if this process is killed,
    the next reload can finish the work."""
    for own, key, entry, _, _ in changes:
        if entry is None:
            own.remove(key)
            record.delete(own.record_key(key))
            continue
        record.put(own.record_key(key), _digest(entry.value))
        try:
            own.put(key, entry.value)
        except ValueError as error:
            raise Error(f"{entry.rule}: {error}") from None
    for own, key, entry, _, _ in changes:
        if entry and own.map.get(key) is None:  # An LRU map makes room without saying so.
            raise Error(f"{entry.rule}: {own.name} has no room for all of its entries; enlarge it")


def undo(changes: list[Change], record: bpf.Map) -> None:
    for own, key, _, previous, recorded in reversed(changes):
        if recorded:
            record.put(own.record_key(key), recorded)
        if previous is None:
            own.remove(key)
        else:
            own.map.put(key, previous[: own.map.shape.value_size])
        if not recorded:
            record.delete(own.record_key(key))
