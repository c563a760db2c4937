"""The Set= lines of a policy, as entries for the maps of its C filter."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

from ..errors import Error
from ..kernel import bpf
from ..rules.model import Policy
from . import c_values
from .compiler import Table
from .compiler.source import Source

ARRAYS = (bpf.ARRAY, bpf.PERCPU_ARRAY)
KEYED = (bpf.HASH, bpf.LRU_HASH, bpf.LPM_TRIE, *bpf.PER_CPU, bpf.ARRAY)


class Entry(NamedTuple):
    value: bytes
    rule: str  # To quote in an error.


Entries = dict[str, dict[bytes, Entry]]  # By map, then by key.


def require_index(name: str, shape: bpf.Shape, key: bytes) -> None:
    if shape.type in ARRAYS and int.from_bytes(key, "little") >= shape.entries:
        raise ValueError(f"{name} holds {shape.entries} entries, numbered from 0; use a lower index, or enlarge it")


def _require_sequences(source: Source, entries: Entries) -> None:
    for name in re.findall(r"^\s*#\s*pragma\s+alfwrapper\s+sequence\s+(\w+)", source.text, re.MULTILINE):
        indexes = sorted(int.from_bytes(key, "little") for key in entries.get(name, ()))
        if not indexes or indexes != list(range(len(indexes))):
            fix = f"give --set {name},0,... then 1, and so on"
            raise Error(f"{source.path}: the sequence is missing or has a gap; {fix}")


def parse(
    policy: Policy, source: Source, tables: dict[str, Table], index_of: c_values.InterfaceIndex = socket.if_nametoindex
) -> Entries:
    entries: Entries = {}
    codecs: dict[str, tuple[c_values.Codec, c_values.Codec]] = {}
    for name, key_text, value_text, rule in policy.sets:
        if name not in tables:
            raise Error(f"{rule}: {source.path} has no map {name}; it has {', '.join(tables) or 'none'}")
        shape, key_type, value_type = tables[name]
        if shape.type not in KEYED:
            raise Error(f"{rule}: only hashes, arrays and LPM tries can be set")
        if name not in codecs:
            key_codec = c_values.codec(key_type, shape.key_size, index_of)
            codecs[name] = key_codec, c_values.codec(value_type, shape.value_size, index_of)
        if c_values.is_set(key_type, value_type):
            key_text, value_text = value_text, key_text
        known = entries.setdefault(name, {})
        try:
            key, value = codecs[name][0].parse(key_text), codecs[name][1].parse(value_text)
            require_index(name, shape, key)
        except ValueError as error:
            raise Error(f"{rule}: {error}") from None
        if key in known and known[key].value != value and c_values.type_name(value_type) != "index":
            raise Error(f"{rule}: this key is set twice; keep one")
        known[key] = Entry(value, rule)
        if len(known) > shape.entries:
            raise Error(f"{rule}: {name} holds {shape.entries} entries; enlarge it")
    _require_sequences(source, entries)
    return entries
