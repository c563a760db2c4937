"""Makes and finds filters with this process's own privilege. The broker does the same for others."""

from __future__ import annotations

import errno
import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from ..errors import Error
from ..kernel import bpf, privileges, sockets
from ..rules.table import BUILT_IN_KINDS, KEEPER_KINDS
from . import layouts, stock
from .compiler import Compiled, cache
from .kernel_filter import Attachment, KernelFilter, Label, kernel_name, owner_of, role_of
from .stock import ON_CGROUP, VARIANTS

if TYPE_CHECKING:
    from .own_filter import OwnFilter

_DROP_ALL = bpf.INSTRUCTION.pack(0xB7, 0, 0, 0) + bpf.INSTRUCTION.pack(0x95, 0, 0, 0)


class Backend(Protocol):
    """Who makes the kernel's objects: this process, or the broker."""

    def create(
        self, name: str, kinds: list[str], variants: list[str], on: Sequence[socket.socket], pages: int
    ) -> KernelFilter:
        """A filter with a program of each variant and a blank table. `on` are the sockets that it is for, if any."""

    def table(self, pages: int) -> bpf.Map: ...

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program: ...

    def attach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor, guard: bool) -> KernelFilter:
        """All of a filter's programs for a cgroup, or none. Returns the filter with the maps that it has gained."""

    def detach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor) -> None: ...

    def every(self, name: str | None = None) -> Iterator[KernelFilter]:
        """The filters that this user may see, or those with this name: in all network namespaces, closed ones too."""


def variants_for(on: Sequence[socket.socket]) -> list[str]:
    return sorted({"tcp" if sockets.is_tcp(sock) else "udp" for sock in on})


def table_shape(pages: int) -> bpf.Shape:
    return bpf.Shape(bpf.ARRAY, 4, layouts.PAGE, pages, bpf.MMAPABLE | bpf.INNER_MAP)


class Loader:
    def __init__(
        self, owner: int, store: cache.Cache = cache.SYSTEM, own: OwnFilter | None = None, hardened: bool = False
    ) -> None:
        """`hardened` says that programs will be loaded with CAP_BPF alone, whatever this process has now."""
        hardened = hardened or not privileges.has(privileges.PERFMON | privileges.SYS_ADMIN)
        self._owner, self._own, self._stock = owner, own, stock.StockPrograms(hardened, store)

    def _is_chained(self, variant: str) -> bool:
        return bool(self._own and variant in self._own.compiled)

    def _stock_program(self, variant: str, kinds: list[str], entry: str = "") -> Compiled:
        return self._stock.program(variant, kinds, self._is_chained(variant), entry)

    def shapes(self, kinds: list[str], variants: list[str]) -> dict[str, bpf.Shape]:
        """The maps of such a filter, besides its table and label. "cgroup" stands for all the programs there."""
        found = {"keeper": bpf.Shape(bpf.ARRAY, 4, 16, 1)} if KEEPER_KINDS.intersection(kinds) else {}
        for variant in [*variants, "sequence"] if "sequence" in kinds else variants:
            for each in stock.on_cgroup(kinds) if variant == "cgroup" else [variant]:
                found.update({name: table.shape for name, table in self._stock_program(each, kinds).tables.items()})
        return found

    def table(self, pages: int) -> bpf.Map:
        return bpf.Map.create(kernel_name(self._owner, "table"), table_shape(pages))

    def create(
        self, name: str, kinds: list[str], variants: list[str], on: Sequence[socket.socket], pages: int
    ) -> KernelFilter:
        cookies, digest = list(map(sockets.cookie, on)), self._own.digest if self._own else ""
        blank = self.table(pages)
        maps = [
            bpf.Map.create(kernel_name(self._owner, role), shape, blank if role == "rules" else None)
            for role, shape in self.shapes(kinds, variants).items()
        ]
        label = Label(name, sorted({*kinds, *BUILT_IN_KINDS}), cookies, digest)
        loaded = KernelFilter([*maps, self._frozen("label", label._asdict())], [])
        loaded.swap(blank)
        own_maps = []
        if self._own and "pause" in loaded:
            loaded.maps.update(self._own.fill(self._owner, loaded["pause"]))
            loaded.maps["own_types"] = self._frozen("own_types", self._own.description.fields())
            own_maps = [own.map for own in self._own.maps.values()]
        for variant in variants:
            if variant == "cgroup":  # Filters are found by their programs, so a harmless one stands in until it is on.
                program = bpf.Program.load(kernel_name(self._owner, "anchor"), bpf.SOCKET_FILTER, _DROP_ALL)
            else:
                program = self.program(loaded, variant)
            loaded.programs[role_of(program)] = self._bound(program, loaded)
            for each in own_maps:  # Also those that the code never uses, so that `map` finds them.
                program.bind(each)
        return loaded

    def _frozen(self, role: str, fields: dict[str, object]) -> bpf.Map:
        text = json.dumps(fields).encode()
        made = bpf.Map.create(kernel_name(self._owner, role), bpf.Shape(bpf.ARRAY, 4, len(text), 1))
        made.put(layouts.FIRST, text)
        made.freeze()
        return made

    @staticmethod
    def _bound(program: bpf.Program, loaded: KernelFilter) -> bpf.Program:
        """The table is left out, since a reload must be able to free it."""
        for role, each in loaded.maps.items():
            if role != "table":
                program.bind(each)
        return program

    def _code(self, loaded: KernelFilter, variant: str, entry: str = "") -> tuple[Compiled, bytes]:
        compiled = self._stock_program(variant, loaded.label.kinds, entry)
        return compiled, compiled.patched({name: loaded[name].fd for _, name in compiled.uses})

    def finished(self, code: bytes) -> bytes:
        """A subclass may change a program before it is loaded."""
        return code

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program:
        compiled, code = self._code(loaded, variant)
        start = 0
        if self._own and self._is_chained(variant):
            from .rewriting import chain

            compiled, own = self._own.code(variant)
            accepted, refused = (self._code(loaded, variant, f"alf_entry_{end}")[1] for end in ("accepted", "refused"))
            code, start = chain(code, own, accepted, refused)
        kind = VARIANTS[variant]
        try:
            return bpf.Program.load(kernel_name(self._owner, variant), kind.type, self.finished(code), kind.hook)
        except bpf.Rejected as rejection:
            from .compiler.driver import verifier_error

            raise verifier_error(compiled.source(), str(rejection), start) from None

    def cgroup_programs(self, loaded: KernelFilter) -> dict[str, bpf.Program]:
        """`loaded` gains the maps that they need, if it lacks them."""
        kinds = loaded.label.kinds
        for role, shape in self.shapes(kinds, ["cgroup"]).items():
            if role not in loaded:
                loaded.maps[role] = bpf.Map.create(kernel_name(self._owner, role), shape)
        return {variant: self._bound(self.program(loaded, variant), loaded) for variant in stock.on_cgroup(kinds)}

    def attach_cgroup(
        self, loaded: KernelFilter, cgroup: bpf.Descriptor, guard: bool, namespace: int | None = None
    ) -> KernelFilter:
        path = os.readlink(f"/proc/self/fd/{cgroup.fd}")
        attachment = Attachment(path, os.fstat(cgroup.fd).st_ino, namespace or sockets.namespace(), guard)
        programs, record = self.cgroup_programs(loaded), self._frozen("cgroup", attachment._asdict())
        programs["ingress"].bind(record)
        try:
            for variant, program in programs.items():
                program.attach_to(cgroup, hook := VARIANTS[variant].hook)
                if program.id not in bpf.attached_ids(cgroup, hook):
                    raise OSError(errno.ENOENT, "it was detached at once")
        except OSError as error:
            for variant, program in programs.items():
                with suppress(OSError):
                    program.detach_from(cgroup, VARIANTS[variant].hook)
            fix = "another program there may exclude others; see `bpftool cgroup tree` and `alfwrapper doctor`"
            raise Error(f"{path}: the filter cannot be attached ({error.strerror}); {fix}") from None
        return KernelFilter([*loaded.maps.values(), record], loaded.programs.values())

    def detach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor) -> None:
        for variant in reversed(ON_CGROUP.values()):
            for program in bpf.Program.every(bpf.attached_ids(cgroup, variant.hook)):
                if loaded.id in program.map_ids():
                    program.detach_from(cgroup, variant.hook)

    def _programs_by_filter(self, name: str | None) -> list[list[int]]:
        """Program ids, so that no descriptor stays open for a filter until it is its turn."""
        orders: dict[int, tuple[int, str] | None] = {}
        programs: dict[int, list[int]] = {}
        for program in bpf.Program.every():
            owner = owner_of(program)
            if owner is None or self._owner not in (0, owner):
                continue
            ids = program.map_ids()
            label_id = next((number for number in ids if number in orders), None)
            if label_id is None:
                maps = map(bpf.Map.by_id, reversed(ids))
                if (label := next((each for each in maps if role_of(each) == "label"), None)) is None:
                    continue
                label_id, orders[label.id] = label.id, None
                with suppress(ValueError, KeyError, TypeError):  # Not ours, whatever its name.
                    orders[label_id] = (owner, str(Label.read(label).name))
            programs.setdefault(label_id, []).append(program.id)
        wanted = [(order, number) for number, order in orders.items() if order and name in (None, order[1])]
        return [programs[number] for _, number in sorted(wanted)]

    def every(self, name: str | None = None) -> Iterator[KernelFilter]:
        if not privileges.has(privileges.SYS_ADMIN):
            raise Error("finding filters needs CAP_SYS_ADMIN; run this as root")
        for ids in self._programs_by_filter(name):
            if programs := list(bpf.Program.every(ids)):
                map_ids = {number for program in programs for number in program.map_ids()}
                # Whoever holds the descriptor of a cgroup program can attach it to any cgroup, so those stay here.
                loaded = KernelFilter(
                    map(bpf.Map.by_id, map_ids), (each for each in programs if role_of(each) not in ON_CGROUP)
                )
                _open_table(loaded)
                yield loaded


def _open_table(loaded: KernelFilter) -> None:
    """Open the table that is in force. A reload may free it between the two calls."""
    for _ in range(100):
        number = loaded["rules"].get(layouts.FIRST) if "rules" in loaded else None
        if number is None:
            return
        with suppress(FileNotFoundError):
            loaded.maps["table"] = bpf.Map.by_id(int.from_bytes(number, "little"))
            return
