"""The BPF programs that are compared, loaded and filled."""

from __future__ import annotations

import socket
import struct

from alfwrapper.bpf.compiler import compile_filter
from alfwrapper.bpf.kernel_filter import KernelFilter
from alfwrapper.kernel import bpf

from . import loops
from .bench import frames
from .lists import Listing

XDP_DROP, XDP_PASS = 1, 2
_MOVE, _EXIT = 0xB7, 0x95


def constant(result: int, kind: int = bpf.SOCKET_FILTER) -> bpf.Program:
    """Reads nothing, so it shows what the measuring itself costs."""
    code = bpf.INSTRUCTION.pack(_MOVE, 0, 0, result) + bpf.INSTRUCTION.pack(_EXIT, 0, 0, 0)
    return bpf.Program.load("constant", kind, code)


def product(flags: list[tuple[str, str]]) -> KernelFilter:
    """As for a TCP listener."""
    with socket.socket(socket.AF_INET6) as sock:
        loaded: KernelFilter = frames.load(flags, [sock])[1]
    return loaded


def _baseline(name: str, **defines: int) -> tuple[bpf.Program, bpf.Map]:
    compiled = compile_filter(str(loops.SOURCES / f"{name}.c"), {"ALF_TCP": 0, **defines})
    entries = bpf.Map.create("entries", compiled.tables["entries"].shape)
    return bpf.Program.load("baseline", bpf.SOCKET_FILTER, compiled.patched({"entries": entries.fd})), entries


def reading_only(passes: bool) -> bpf.Program:
    return _baseline("floor", PASSES=int(passes))[0]


def _linear(name: str, values: list[bytes]) -> bpf.Program:
    program, entries = _baseline(name, ENTRIES=len(values))
    for index, value in enumerate(values):
        entries.put(struct.pack("=I", index), value)
    return program


def linear_subnets(listing: Listing) -> bpf.Program:
    values = [struct.pack("=3Q", *divmod(each.network, 1 << 64), each.length) for each in listing.prefixes]
    return _linear("linear_subnets", values)


def linear_interfaces(indexes: list[int]) -> bpf.Program:
    return _linear("linear_interfaces", [struct.pack("=I", index) for index in indexes])


def trie(listing: Listing) -> bpf.Program:
    program, entries = _baseline("trie", VERSION=listing.version, ALLOW=int(listing.allow))
    loops.fill(entries, [struct.pack("=I", each.length) + each.packed for each in listing.prefixes], bytes(8))
    return program


def kernel_memory(held: bpf.Descriptor) -> int:
    """Bytes, by the kernel's own account."""
    with open(f"/proc/self/fdinfo/{held.fd}") as info:
        return next(int(line.split()[1]) for line in info if line.startswith("memlock:"))
