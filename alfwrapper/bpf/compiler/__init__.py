"""Restricted C to instructions."""

from __future__ import annotations

import json
import os
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...files import shipped
from ...kernel.bpf import Shape
from . import cache

if TYPE_CHECKING:
    from .source import Source


class Table(NamedTuple):
    """A map that the C declares. BCC describes a type by its name, or as [name, fields, kind]."""

    shape: Shape
    key_type: Any
    value_type: Any


class Compiled(NamedTuple):
    source: Callable[[], Source]  # It is joined only when an error must be placed.
    code: bytes
    tables: dict[str, Table]
    uses: list[tuple[int, str]]  # The byte offset of each instruction that names a map.
    missing_returns: list[int]  # Lines of the joined source.

    def faults(self) -> list[str]:
        """The code drops each packet that takes such a path."""
        fault = "a function can end without a result; end it with a return, such as `return ALF_DROP;`"
        return [f"{self.source().place(line)}: {fault}" for line in self.missing_returns]

    def patched(self, fds: dict[str, int]) -> bytes:
        code = bytearray(self.code)
        for at, name in self.uses:
            code[at + 4 : at + 8] = fds[name].to_bytes(4, "little")
        return bytes(code)


@lru_cache(maxsize=1)
def _stock_files() -> str:
    """A digest of all C that we ship. Reading it is much quicker than joining a source."""
    files = []
    for folder in (shipped.folder("filters"), os.path.join(shipped.folder("filters"), "stock")):
        for name in sorted(name for name in os.listdir(folder) if name.endswith((".c", ".h"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                files.append(f"{name}\0{file.read().decode()}")
    return cache.key("\0".join(files))


def _joined(path: str, defines: dict[str, int], layouts: str) -> Source:
    from .source import Source

    return Source(path, defines, layouts)


def compile_entries(
    path: str, defines: dict[str, int], store: cache.Cache = cache.SYSTEM, layouts: str = ""
) -> dict[str, Compiled]:
    """Compile a file, or take it from the cache. `layouts` is the text of the header "layouts.h".

    Returns a program for the function `filter`, and one for each function whose name starts with alf_entry_.
    """
    source = lru_cache(maxsize=1)(partial(_joined, path, defines, layouts))
    is_shipped = os.path.dirname(path) == shipped.folder("filters")
    if is_shipped and layouts:
        key = cache.key(f"{_stock_files()} {os.path.basename(path)} {defines}\n{layouts}")
    else:
        key = cache.key(source().text) if source().self_contained else ""
    # The broker has a cache of its own, for what an installation has not put into the system's.
    result = (cache.SYSTEM.read(key) or store.read(key)) if key else None
    if result is None:
        from .driver import run_bcc

        result = run_bcc(source())
        if key:
            store.write(key, result, public=is_shipped)
    fields = json.loads(result)
    tables = {name: Table(Shape(*shape), *types) for name, (shape, *types) in fields["maps"].items()}
    return {
        entry: Compiled(
            source, bytes.fromhex(program["code"]), tables, program["uses"], fields.get("missing_returns", [])
        )
        for entry, program in fields["programs"].items()
    }


def compile_filter(
    path: str, defines: dict[str, int], store: cache.Cache = cache.SYSTEM, layouts: str = ""
) -> Compiled:
    return compile_entries(path, defines, store, layouts)["filter"]
