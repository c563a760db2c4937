"""The user's own C: compiled, with its maps made and filled."""

from __future__ import annotations

import errno
import re
from hashlib import blake2b

from ..errors import Error
from ..kernel import bpf
from ..rules.model import Policy
from . import c_values
from .compiler import Compiled, Table, compile_filter
from .compiler.source import Source, locate

_SETTABLE = (bpf.HASH, bpf.ARRAY, bpf.LRU_HASH, bpf.LPM_TRIE, *bpf.PER_CPU)
_NEED_A_HOLDER = (3, 4, 12, 13)  # Maps of programs, perf events and maps.


def digest(policy: Policy) -> str:
    """Changes when the source or a Set= does."""
    content = (Source(locate(policy.filter), {}).text, [entry[:3] for entry in policy.sets])
    return blake2b(ascii(content).encode(), digest_size=16).hexdigest()


def _entry(table: Table, key: str, value: str) -> tuple[bytes, bytes]:
    if table.shape.type not in _SETTABLE:
        raise ValueError("only hashes, arrays and LPM tries can be set")
    if c_values.is_set(table.key_type, table.value_type):
        key, value = value, key
    shape = table.shape
    return (
        c_values.codec(table.key_type, shape.key_size).parse(key),
        c_values.codec(table.value_type, shape.value_size).parse(value),
    )


class OwnFilter:
    def __init__(self, policy: Policy, variants: list[str]) -> None:
        path = locate(policy.filter)
        self.digest = digest(policy)
        self.compiled = {variant: compile_filter(path, {"ALF_TCP": int(variant == "tcp")}) for variant in variants}
        self.tables: dict[str, Table] = {}
        for compiled in self.compiled.values():
            for name, table in compiled.tables.items():
                if table.shape.type in _NEED_A_HOLDER:
                    raise Error(f"{path}: {name} holds programs, events or maps, which needs a daemon; use another map")
                if self.tables.setdefault(name, table) != table:
                    raise Error(f"{path}: {name} differs between TCP and UDP; declare it outside #if ALF_TCP")
        self.maps = {name: bpf.Map.create("own", table.shape) for name, table in self.tables.items()}
        filled = self._fill(policy, path)
        text = self.compiled[variants[0]].source.text
        for name in re.findall(r"^\s*#\s*pragma\s+alfwrapper\s+sequence\s+(\w+)", text, re.MULTILINE):
            indexes = sorted(int.from_bytes(key, "little") for key in filled.get(name, ()))
            if not indexes or indexes != list(range(len(indexes))):
                raise Error(f"{path}: the sequence is missing or has a gap; give --set {name},0,... then 1, and so on")

    def _fill(self, policy: Policy, path: str) -> dict[str, dict[bytes, bytes]]:
        filled: dict[str, dict[bytes, bytes]] = {}
        for name, key_text, value_text, rule in policy.sets:
            if name not in self.tables:
                raise Error(f"{rule}: {path} has no map {name}; it has {', '.join(self.tables) or 'none'}")
            try:
                key, value = _entry(self.tables[name], key_text, value_text)
                known = filled.setdefault(name, {}).setdefault(key, value)
                if known != value and c_values.type_name(self.tables[name].value_type) != "index":
                    raise ValueError("this key is set twice; keep one")
                self.maps[name].put(key, value)
            except ValueError as error:
                raise Error(f"{rule}: {error}") from None
            except OSError as error:
                full = error.errno in (errno.E2BIG, errno.ENOSPC)
                cause = (
                    f"{name} holds {self.tables[name].shape.entries} entries; enlarge it" if full else error.strerror
                )
                raise Error(f"{rule}: {cause}") from None
        for name, entries in filled.items():
            if any(self.maps[name].get(key) is None for key in entries):  # An LRU map makes room without a word.
                raise Error(f"{path}: {name} has no room for {len(entries)} entries; enlarge it")
        return filled

    def code(self, variant: str) -> tuple[Compiled, bytes]:
        compiled = self.compiled[variant]
        return compiled, compiled.patched({name: held.fd for name, held in self.maps.items()})
