"""The stock programs. Each source is compiled once for all rules, and switches then make a program of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..files import shipped
from ..kernel import bpf
from . import layouts, switches
from .compiler import Compiled, cache, compile_entries


class Variant(NamedTuple):
    source: str
    type: int
    entry: str = "filter"
    hook: int = 0
    is_tcp: bool = False
    switches: tuple[str, ...] = ()
    kind: str = ""  # The only kind of rule that needs it.


MACHINE_SOURCE = "machine.c"  # With the kind "machine", it takes the place of cgroup.c.
# In the order of attaching: the service's own datagrams must be noted before their replies are judged.
ON_CGROUP = {
    "create": Variant(MACHINE_SOURCE, bpf.CGROUP_SOCK, "alf_entry_create", bpf.SOCK_CREATE, kind="machine"),
    "bound4": Variant(MACHINE_SOURCE, bpf.CGROUP_SOCK, "alf_entry_bound", bpf.POST_BIND4, kind="machine"),
    "bound6": Variant(MACHINE_SOURCE, bpf.CGROUP_SOCK, "alf_entry_bound", bpf.POST_BIND6, kind="machine"),
    "bind4": Variant("cgroup.c", bpf.CGROUP_SOCK_ADDR, "alf_entry_bind", bpf.BIND4, kind="keys"),
    "bind6": Variant("cgroup.c", bpf.CGROUP_SOCK_ADDR, "alf_entry_bind", bpf.BIND6, kind="keys"),
    "egress": Variant("cgroup.c", bpf.CGROUP_SKB, "alf_entry_egress", bpf.EGRESS, kind="outgoing"),
    "options": Variant("cgroup.c", bpf.CGROUP_SOCKOPT, "alf_entry_options", bpf.SETSOCKOPT),
    "connect4": Variant("cgroup.c", bpf.CGROUP_SOCK_ADDR, "alf_entry_connect4", bpf.CONNECT4),
    "connect6": Variant("cgroup.c", bpf.CGROUP_SOCK_ADDR, "alf_entry_connect6", bpf.CONNECT6),
    "send4": Variant("cgroup.c", bpf.CGROUP_SOCK_ADDR, "alf_entry_send4", bpf.SENDMSG4),
    "send6": Variant("cgroup.c", bpf.CGROUP_SOCK_ADDR, "alf_entry_send6", bpf.SENDMSG6),
    "ingress": Variant("cgroup.c", bpf.CGROUP_SKB, "filter", bpf.INGRESS),
}
# "tokens" hears signed knocks in datagrams for a TCP service.
VARIANTS = {
    "tcp": Variant("socket.c", bpf.SOCKET_FILTER, is_tcp=True),
    "udp": Variant("socket.c", bpf.SOCKET_FILTER),
    "tokens": Variant("socket.c", bpf.SOCKET_FILTER, switches=("tokens_only",)),
    "sequence": Variant("watcher.c", bpf.SK_LOOKUP),
    "xdp": Variant("xdp.c", bpf.XDP),
    "lookup": Variant(MACHINE_SOURCE, bpf.SK_LOOKUP, "alf_entry_lookup"),
    "learn": Variant(MACHINE_SOURCE, bpf.SOCKET_FILTER, "alf_entry_learn"),
    **ON_CGROUP,
}


def on_cgroup(kinds: list[str]) -> list[str]:
    """The variants that make up a cgroup's filter."""
    always = ["ingress"] if "guard" in kinds else [name for name, each in ON_CGROUP.items() if not each.kind]
    found = [name for name, each in ON_CGROUP.items() if name in always or each.kind in kinds]
    return [name for name in found if name != "options" or "machine" not in kinds]


def switches_for(kinds: Sequence[str], has_sockets: bool) -> list[str]:
    """On a cgroup, a filter that was made for sockets is a guard. Only outgoing rules make it remember UDP peers."""
    return [*kinds, "guard"] if has_sockets and "outgoing" not in kinds else [*kinds]


def programs_for(kinds: list[str], variants: list[str]) -> list[str]:
    """All that such a filter has. Among `variants`, "cgroup" stands for all the programs there."""
    found = [each for variant in variants for each in (on_cgroup(kinds) if variant == "cgroup" else [variant])]
    return [*found, "sequence"] if "sequence" in kinds else found


def header() -> str:
    """The text of "layouts.h"."""
    return layouts.c_header() + switches.DEFINES


def switched(compiled: Compiled, on: Iterable[str]) -> Compiled:
    """With these switches on. It keeps only the maps that the remaining code uses."""
    code, places = switches.set_to(compiled.code, set(on))
    uses = [(8 * places[at // 8], name) for at, name in compiled.uses if at // 8 in places]
    return compiled._replace(code=code, uses=uses, tables={name: compiled.tables[name] for _, name in uses})


class StockPrograms:
    """`hardened` programs are for a loader that has CAP_BPF alone. filters/stock/steps.h says how they differ."""

    def __init__(self, hardened: bool, store: cache.Cache = cache.SYSTEM) -> None:
        self._hardened, self._store = hardened, store
        self._images: dict[tuple[str, bool, bool], dict[str, Compiled]] = {}
        self._programs: dict[tuple[object, ...], Compiled] = {}

    def image(self, variant: Variant, is_chained: bool = False) -> dict[str, Compiled]:
        """All entries of its source, with their switches still open. Only this step may need the compiler."""
        if (key := (variant.source, variant.is_tcp, is_chained)) not in self._images:
            path = os.path.join(shipped.folder("filters"), variant.source)
            defines = {
                "ALF_TCP": int(variant.is_tcp),
                "ALF_HARDENED": int(self._hardened),
                "ALF_CHAINED": int(is_chained),
            }
            self._images[key] = compile_entries(path, defines, self._store, header())
        return self._images[key]

    def program(self, name: str, kinds: list[str], is_chained: bool = False, entry: str = "") -> Compiled:
        variant = VARIANTS[name]
        if "machine" in kinds and name in ON_CGROUP:
            variant = variant._replace(source=MACHINE_SOURCE)
        on = frozenset((*kinds, *variant.switches))
        if (key := (name, is_chained, entry, on)) not in self._programs:
            self._programs[key] = switched(self.image(variant, is_chained)[entry or variant.entry], on)
        return self._programs[key]


def gate() -> Compiled:
    """The program on Docker's own cgroup, which has no rules."""
    return compile_entries(os.path.join(shipped.folder("filters"), "gate.c"), {}, layouts=header())["filter"]


def compile_all() -> None:
    """Fill the system's cache, so that no start with stock rules needs the compiler, whoever makes it."""
    gate()
    for hardened in (False, True):
        programs = StockPrograms(hardened)
        for variant in (each for each in VARIANTS.values() if not hardened or each.source != MACHINE_SOURCE):
            programs.image(variant)
