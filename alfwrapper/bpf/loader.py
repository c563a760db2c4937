"""Makes filters with this process's own privilege. The broker does the same for others."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

from ..errors import Error
from ..kernel import bpf, privileges, sockets
from ..rules.table import BUILT_IN_KINDS, KEEPER_KINDS
from . import cgroup_hooks, finding, layouts, peers, stock
from .compiler import Compiled, cache
from .kernel_filter import Attachment, KernelFilter, Label, frozen, kernel_name, role_of
from .stock import VARIANTS

if TYPE_CHECKING:
    from .own_filter import OwnFilter

_DROP_ALL = bpf.INSTRUCTION.pack(0xB7, 0, 0, 0) + bpf.INSTRUCTION.pack(0x95, 0, 0, 0)


class Backend(Protocol):
    """Who makes and finds the kernel's objects: this process, or the broker."""

    def create(
        self, name: str, kinds: list[str], variants: list[str], on: Sequence[socket.socket], pages: int
    ) -> KernelFilter:
        """A filter with a program of each variant and a blank table. `on` are the sockets that it is for, if any."""

    def table(self, pages: int) -> bpf.Map: ...

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program: ...

    def attach_cgroup(
        self, loaded: KernelFilter, cgroup: bpf.Descriptor, guard: bool, more_kinds: Sequence[str] = ()
    ) -> KernelFilter:
        """Its programs replace any that it has there. Returns the filter with the maps that it has gained."""

    def detach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor) -> None: ...

    def every(self, name: str | None = None, cgroup: str = "") -> Iterator[KernelFilter]:
        """The filters that this user may see, or those with this name: in all network namespaces, closed ones too.

        With `cgroup`, those that have no program on it may be left out.
        """

    def again(self, loaded: KernelFilter) -> KernelFilter | None:
        """The same filter as it is now, unless it is gone."""


def variants_for(on: Sequence[socket.socket]) -> list[str]:
    return sorted({"tcp" if sockets.is_tcp(sock) else "udp" for sock in on})


def table_shape(pages: int) -> bpf.Shape:
    return bpf.Shape(bpf.ARRAY, 4, layouts.PAGE, pages, bpf.MMAPABLE | bpf.INNER_MAP)


def hearing_marks() -> bpf.Map:
    """Root's keepers mark the sockets that hear tokens in this map, so that the machine's filter lets tokens by.

    All of them share it, and whichever comes first makes it. The caller holds the lock.
    """
    name = kernel_name(0, "hearing")
    found = next((each for each in bpf.Map.every() if each.name == name), None)
    return found or bpf.Map.create(name, bpf.Shape(bpf.SK_STORAGE, 4, 8, 0, bpf.NO_PREALLOC))


def _switches(loaded: KernelFilter) -> list[str]:
    return stock.switches_for(loaded.label.kinds, bool(loaded.label.cookies))


def _bind(program: bpf.Program, loaded: KernelFilter, *others: bpf.Map) -> bpf.Program:
    """Make all maps findable through the program. The table is left out, since a reload must be able to free it."""
    for each in (*(each for role, each in loaded.maps.items() if role != "table"), *others):
        program.bind(each)
    return program


class Loader:
    def __init__(
        self, owner: int, store: cache.Cache = cache.SYSTEM, own: OwnFilter | None = None, hardened: bool = False
    ) -> None:
        """`hardened` says that programs will be loaded with CAP_BPF alone, whatever this process has now."""
        hardened = hardened or not privileges.has(privileges.PERFMON | privileges.SYS_ADMIN)
        self._owner, self._own, self._stock = owner, own, stock.StockPrograms(hardened, store)

    def _stock_program(self, variant: str, kinds: list[str], entry: str = "") -> Compiled:
        return self._stock.program(variant, kinds, bool(self._own and variant in self._own.compiled), entry)

    def shapes(self, kinds: list[str], variants: list[str]) -> dict[str, bpf.Shape]:
        """The maps of such a filter, besides its table and label. Only this step may need the compiler."""
        found = {"keeper": bpf.Shape(bpf.ARRAY, 4, 16, 1)} if KEEPER_KINDS.intersection(kinds) else {}
        # A keeper may start before a guard is on, so a filter with keys has the maps that the two share from the start.
        shared = ["bind4", "tokens"] if "keys" in kinds else []
        for variant in (*stock.programs_for(kinds, variants), *shared):
            found.update({name: table.shape for name, table in self._stock_program(variant, kinds).tables.items()})
        return found

    def _add_maps(self, loaded: KernelFilter, variants: list[str]) -> None:
        for role, shape in self.shapes(_switches(loaded), variants).items():
            if role == "hearing" and role not in loaded:
                loaded.maps[role] = hearing_marks()
            elif role not in loaded:
                template = loaded["table"] if shape.type in (bpf.ARRAY_OF_MAPS, bpf.HASH_OF_MAPS) else None
                loaded.maps[role] = bpf.Map.create(kernel_name(self._owner, role), shape, template)
                if role == "peers":
                    peers.set_clock(loaded)

    def table(self, pages: int) -> bpf.Map:
        return bpf.Map.create(kernel_name(self._owner, "table"), table_shape(pages))

    def create(
        self, name: str, kinds: list[str], variants: list[str], on: Sequence[socket.socket], pages: int
    ) -> KernelFilter:
        cookies = list(map(sockets.cookie, on))
        label = Label(name, sorted({*kinds, *BUILT_IN_KINDS}), cookies, self._own.digest if self._own else "")
        loaded = KernelFilter([self.table(pages), frozen(self._owner, "label", label._asdict())], [])
        self._add_maps(loaded, variants)
        loaded.maps["label"] = loaded.maps.pop("label")  # It is bound last, which is where a search looks first.
        loaded.swap(loaded["table"])
        own_maps = self._own.fill(loaded) if self._own and "pause" in loaded else []
        for variant in variants:
            if variant == "cgroup":  # Filters are found by their programs, so a harmless one stands in until it is on.
                program = bpf.Program.load(kernel_name(self._owner, "anchor"), bpf.SOCKET_FILTER, _DROP_ALL)
            else:
                program = self.program(loaded, variant)
            loaded.programs[role_of(program)] = _bind(program, loaded, *own_maps)
        return loaded

    def _code(self, loaded: KernelFilter, variant: str, entry: str = "") -> bytes:
        compiled = self._stock_program(variant, _switches(loaded), entry)
        return compiled.patched({name: loaded[name].fd for _, name in compiled.uses})

    def finished(self, code: bytes) -> bytes:
        """A subclass may change a program before it is loaded."""
        return code

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program:
        blamed, code, start = self._stock_program(variant, _switches(loaded)), self._code(loaded, variant), 0
        if self._own and variant in self._own.compiled:
            from .rewriting import chain

            blamed, own = self._own.code(variant)
            endings = (self._code(loaded, variant, f"alf_entry_{end}") for end in ("accepted", "refused"))
            code, start = chain(code, own, *endings)
        kind = VARIANTS[variant]
        try:
            return bpf.Program.load(kernel_name(self._owner, variant), kind.type, self.finished(code), kind.hook)
        except bpf.Rejected as rejection:
            from .compiler.driver import verifier_error

            raise verifier_error(blamed.source(), str(rejection), start) from None

    def cgroup_programs(self, loaded: KernelFilter) -> dict[str, bpf.Program]:
        """`loaded` gains the maps that they need, if it lacks them."""
        self._add_maps(loaded, ["cgroup"])
        return {name: _bind(self.program(loaded, name), loaded) for name in stock.on_cgroup(_switches(loaded))}

    def attach_cgroup(
        self,
        loaded: KernelFilter,
        cgroup: bpf.Descriptor,
        guard: bool,
        more_kinds: Sequence[str] = (),
        namespace: int | None = None,
        loading: AbstractContextManager[None] | None = None,
    ) -> KernelFilter:
        """The broker gives its client's network namespace, and a context in which it has fewer capabilities."""
        present = cgroup_hooks.programs_on(cgroup, loaded)
        path, kinds = os.readlink(f"/proc/self/fd/{cgroup.fd}"), sorted({*loaded.label.kinds, *more_kinds})
        fields = Attachment(path, os.fstat(cgroup.fd).st_ino, namespace or sockets.namespace(), guard, kinds).fields()
        with loading or nullcontext():
            whole, part = (frozen(self._owner, role, fields) for role in ("cgroup", "cgroup_part"))
            attached = KernelFilter([*loaded.maps.values(), whole], loaded.programs.values())
            programs = self.cgroup_programs(attached)
        if "peers" in attached and "peers" not in loaded and present:  # Until the caller says which ports they are.
            peers.mark_older(attached, range(layouts.FIRST_EPHEMERAL_PORT))
        for name, program in programs.items():
            program.bind(whole if name == "ingress" else part)
        try:
            cgroup_hooks.attach(cgroup, programs, present)
        except OSError as error:
            fix = "another program there may exclude others; see `bpftool cgroup tree` and `alfwrapper doctor`"
            raise Error(f"{path}: the filter cannot be attached ({error.strerror}); {fix}") from None
        return attached

    def detach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor) -> None:
        cgroup_hooks.detach(cgroup, loaded)

    def every(self, name: str | None = None, cgroup: str = "") -> Iterator[KernelFilter]:
        return finding.every(self._owner, name, cgroup)

    def again(self, loaded: KernelFilter) -> KernelFilter | None:
        return finding.again(self._owner, loaded)
