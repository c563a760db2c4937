"""The BPF programs that are compared, loaded and filled."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from alfwrapper.bpf.compiler import compile_filter
from alfwrapper.bpf.kernel_filter import KernelFilter
from alfwrapper.bpf.loader import Loader
from alfwrapper.enforce import metadata
from alfwrapper.kernel import bpf, privileges
from alfwrapper.systemd.origin import Origin

from . import loops
from .bench import frames
from .lists import Listing

XDP_DROP, XDP_PASS = 1, 2
COPIES = 5
_MOVE, _EXIT = 0xB7, 0x95


def constant(result: int, kind: int = bpf.SOCKET_FILTER, hook: int = 0) -> bpf.Program:
    """Reads nothing, so it shows what the measuring itself costs."""
    code = bpf.INSTRUCTION.pack(_MOVE, 0, 0, result) + bpf.INSTRUCTION.pack(_EXIT, 0, 0, 0)
    return bpf.Program.load("constant", kind, code, hook)


def product(flags: list[tuple[str, str]]) -> KernelFilter:
    """As for a TCP listener."""
    with socket.socket(socket.AF_INET6) as sock:
        loaded: KernelFilter = frames.load(flags, [sock])[1]
    return loaded


@contextmanager
def as_the_broker() -> Iterator[None]:
    """Leaves only CAP_BPF and CAP_NET_ADMIN in effect. alfwrapper then compiles its hardened filters,
    and the kernel adds barriers against speculation to what it loads."""
    effective, permitted, inheritable = privileges.capabilities()
    privileges.set_capabilities(privileges.BPF | privileges.NET_ADMIN, permitted, inheritable)
    try:
        yield
    finally:
        privileges.set_capabilities(effective, permitted, inheritable)


def copies(
    flags: list[tuple[str, str]], variant: str, hardened: bool = False, barriers: bool = True, guard: bool = False
) -> tuple[KernelFilter, list[bpf.Program]]:
    """One filter's program, loaded several times. Its place in memory changes its speed by a few nanoseconds.

    Without `barriers`, root loads the hardened code. A `guard` remembers no UDP peers.
    """
    origin = Origin(flags)
    image = metadata.image(policy := origin.read(), origin, "")
    kinds = [*policy.kinds, "guard"] if guard else policy.kinds
    with as_the_broker() if hardened and barriers else nullcontext():
        loader = Loader(0, hardened=hardened)
        loaded = loader.create("bench", kinds, ["cgroup" if variant == "ingress" else variant], [], image.pages)
        image.write(loaded["table"])
        return loaded, [loader.program(loaded, variant) for _ in range(COPIES)]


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


def _fill_trie(entries: bpf.Map, listing: Listing) -> None:
    loops.fill(entries, [struct.pack("=I", each.length) + each.packed for each in listing.prefixes], bytes(8))


def trie(listing: Listing) -> bpf.Program:
    program, entries = _baseline("trie", VERSION=listing.version, ALLOW=int(listing.allow))
    _fill_trie(entries, listing)
    return program


def cgroup_tries(listing: Listing) -> list[bpf.Program]:
    """An ingress and an egress program that share an IPv6 allow list."""
    both = [compile_filter(str(loops.SOURCES / "cgroup_trie.c"), {"ALF_TCP": 0, "EGRESS": each}) for each in (0, 1)]
    entries = bpf.Map.create("entries", both[0].tables["entries"].shape)
    _fill_trie(entries, listing)
    return [bpf.Program.load("baseline", bpf.CGROUP_SKB, each.patched({"entries": entries.fd})) for each in both]


def kernel_memory(descriptor: bpf.Descriptor) -> int:
    """Bytes, by the kernel's own account."""
    with open(f"/proc/self/fdinfo/{descriptor.fd}") as info:
        return next(int(line.split()[1]) for line in info if line.startswith("memlock:"))
