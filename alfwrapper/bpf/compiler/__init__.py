"""Restricted C to instructions."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ...kernel.bpf import Shape
from . import cache
from .source import Source


class Table(NamedTuple):
    """A map that the C declares. BCC describes a type by its name, or as [name, fields, kind]."""

    shape: Shape
    key_type: Any
    value_type: Any


class Compiled(NamedTuple):
    source: Source
    code: bytes
    tables: dict[str, Table]
    uses: list[tuple[int, str]]  # The byte offset of each instruction that names a map.

    def patched(self, fds: dict[str, int]) -> bytes:
        code = bytearray(self.code)
        for at, name in self.uses:
            code[at + 4 : at + 8] = fds[name].to_bytes(4, "little")
        return bytes(code)


def compile_filter(
    path: str, defines: dict[str, int], store: cache.Cache = cache.SYSTEM, layouts: str = "", entry: str = "filter"
) -> Compiled:
    """Compile a file, or take it from the cache. `layouts` is the text of the header "layouts.h".

    One compile links `filter` and every function alf_entry_*, and `entry` picks one of them.
    """
    source = Source(path, defines, layouts)
    key = cache.key(source.text) if source.self_contained else None
    result = store.read(key) if key else None
    if result is None:
        from .driver import run_bcc

        result = run_bcc(source)
        if key:
            store.write(key, result, public=source.is_shipped)
    fields = json.loads(result)
    tables = {name: Table(Shape(*shape), *types) for name, (shape, *types) in fields["maps"].items()}
    program = fields["programs"][entry]
    return Compiled(source, bytes.fromhex(program["code"]), tables, program["uses"])
