"""Makes and finds filters with this process's own privilege. The broker does the same for others."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from .. import shipped
from ..errors import Error
from ..kernel import bpf, privileges, sockets
from ..rules.model import KINDS
from . import layouts
from .compiler import Compiled, cache, compile_filter
from .kernel_filter import KernelFilter, Label, kernel_name, owner_of

if TYPE_CHECKING:
    from .own_filter import OwnFilter

# Each variant's source and program type. "tokens" hears signed knocks in datagrams for a TCP service.
_VARIANTS = {
    "tcp": ("combined.c", bpf.SOCKET_FILTER),
    "udp": ("combined.c", bpf.SOCKET_FILTER),
    "tokens": ("combined.c", bpf.SOCKET_FILTER),
    "refused": ("refused.c", bpf.SOCKET_FILTER),
    "sequence": ("watcher.c", bpf.SK_LOOKUP),
    "xdp": ("xdp.c", bpf.XDP),
}
KEEPER_KINDS = {"interfaces", "sequence", "keys"}


class Backend(Protocol):
    """Who makes the kernel's objects: this process, or the broker."""

    def create(self, name: str, kinds: list[str], held: Sequence[socket.socket], pages: int) -> KernelFilter:
        """A filter with a program for each protocol of the sockets, and a blank table."""

    def table(self, pages: int) -> bpf.Map: ...

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program: ...

    def every(self) -> list[KernelFilter]:
        """The filters that this user may see, in all network namespaces, closed ones too."""


def variants_for(held: Sequence[socket.socket]) -> list[str]:
    return sorted({"tcp" if sockets.is_tcp(sock) else "udp" for sock in held}) or ["xdp"]


def table_shape(pages: int) -> bpf.Shape:
    return bpf.Shape(bpf.ARRAY, 4, layouts.PAGE, pages, bpf.MMAPABLE | bpf.INNER_MAP)


class Loader:
    def __init__(
        self, owner: int, store: cache.Cache = cache.SYSTEM, own: OwnFilter | None = None, hardened: bool = False
    ) -> None:
        """`hardened` says that programs will be loaded with CAP_BPF alone, whatever this process has now."""
        self._hardened = hardened or not privileges.has(privileges.PERFMON | privileges.SYS_ADMIN)
        self._owner, self._store, self._own = owner, store, own
        self._compiled: dict[tuple[str, ...], Compiled] = {}

    def _compile(self, variant: str, kinds: list[str]) -> Compiled:
        if (key := (variant, *kinds)) not in self._compiled:
            defines = {**layouts.DEFINES, **{f"ALF_{kind.upper()}": int(kind in kinds) for kind in KINDS}}
            defines.update(ALF_TCP=int(variant == "tcp"), ALF_TOKENS_ONLY=int(variant == "tokens"))
            defines.update(ALF_HARDENED=int(self._hardened))
            path = os.path.join(shipped.folder("filters"), _VARIANTS[variant][0])
            self._compiled[key] = compile_filter(path, defines, self._store)
        return self._compiled[key]

    def shapes(self, kinds: list[str], variants: list[str]) -> dict[str, bpf.Shape]:
        """The maps of such a filter, besides its table and label."""
        found = {"keeper": bpf.Shape(bpf.ARRAY, 4, 16, 1)} if KEEPER_KINDS.intersection(kinds) else {}
        for variant in variants + ["sequence"] * ("sequence" in kinds):
            found.update({name: table.shape for name, table in self._compile(variant, kinds).tables.items()})
        del found["template"]  # The first table is the template, so that both are made the same way.
        return found

    def table(self, pages: int) -> bpf.Map:
        return bpf.Map.create(kernel_name(self._owner, "table"), table_shape(pages))

    def create(self, name: str, kinds: list[str], held: Sequence[socket.socket], pages: int) -> KernelFilter:
        variants = variants_for(held)
        text = Label(name, kinds, list(map(sockets.cookie, held)), self._own.digest if self._own else "").packed()
        shapes = {**self.shapes(kinds, variants), "label": bpf.Shape(bpf.ARRAY, 4, len(text), 1)}
        blank = self.table(pages)
        maps = {
            role: bpf.Map.create(kernel_name(self._owner, role), shape, blank if role == "rules" else None)
            for role, shape in shapes.items()
        }
        maps["label"].put(layouts.FIRST, text)
        maps["label"].freeze()
        loaded = KernelFilter(maps.values(), [])
        loaded.swap(blank)
        for variant in variants:
            loaded.programs[variant] = program = self.program(loaded, variant)
            for each in maps.values():
                program.bind(each)
        return loaded

    def _code(self, loaded: KernelFilter, variant: str) -> tuple[Compiled, bytes]:
        compiled = self._compile(variant, loaded.label.kinds)
        return compiled, compiled.patched({name: loaded[name].fd for _, name in compiled.uses})

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program:
        compiled, code = self._code(loaded, variant)
        start = 0
        if self._own and variant in self._own.compiled:
            from .linker import chain

            compiled, own = self._own.code(variant)
            code, start = chain(code, own, self._code(loaded, "refused")[1])
        try:
            return bpf.Program.load(kernel_name(self._owner, variant), _VARIANTS[variant][1], code)
        except bpf.Rejected as rejection:
            from .compiler.driver import verifier_error

            raise verifier_error(compiled.source, str(rejection), start) from None

    def every(self) -> list[KernelFilter]:
        if not privileges.has(privileges.SYS_ADMIN):
            raise Error("finding filters needs CAP_SYS_ADMIN; run this as root")
        found: dict[int, KernelFilter] = {}
        for program in bpf.Program.every():
            owner = owner_of(program)
            if owner is None or self._owner not in (0, owner):
                continue
            maps = program.maps()
            if any(held.name == kernel_name(owner, "label") for held in maps):
                with suppress(ValueError, KeyError, TypeError):  # Not ours, whatever its name.
                    loaded = KernelFilter(maps, [])
                    found.setdefault(loaded.id, loaded).programs[program.name[11:]] = program
        for loaded in found.values():
            refresh(loaded)
        return list(found.values())


def refresh(loaded: KernelFilter) -> None:
    """Open the table that is in force. A reload may free it between the two calls."""
    for _ in range(100):
        number = loaded["rules"].get(layouts.FIRST) if "rules" in loaded else None
        if number is None:
            return
        with suppress(FileNotFoundError):
            loaded["table"] = bpf.Map.by_id(int.from_bytes(number, "little"))
            return
