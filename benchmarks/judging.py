"""Times programs on varied packets without sending any, and holds every verdict against the expected one."""

from __future__ import annotations

import random
import socket
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from alfwrapper.addresses.prefixes import Prefix
from alfwrapper.kernel import bpf

from . import loops, programs
from .bench import Bench, Case, Key, frames, require
from .lists import Listing, batch
from .results import Samples

BATCH = 4096
PORT = 2000  # To which the probes go.
# The low byte of a pass and of a drop, for each kind of program.
_RESULTS = {bpf.SOCKET_FILTER: (0xFF, 0), bpf.CGROUP_SKB: (1, 0), bpf.XDP: (programs.XDP_PASS, programs.XDP_DROP)}


class Probes(NamedTuple):
    frames: Sequence[bytes]
    results: Sequence[int]


def _frame(source: Prefix, protocol: int) -> bytes:
    """A datagram, or a SYN. Each source has a port of its own."""
    datagram: bytes = frames.frame(source)[:-8] + struct.pack(">4H", 32768 + source.network % 28229, PORT, 8, 0)
    if protocol == socket.IPPROTO_UDP:
        return datagram
    frame = bytearray(datagram + struct.pack(">IBBH4x", 0, 0x50, 0x02, 65535))
    length_at, protocol_at = (17, 23) if source.version == 4 else (19, 20)
    frame[length_at] += len(frame) - len(datagram)
    frame[protocol_at] = protocol
    return bytes(frame)


def probes(
    allowed: list[Prefix], denied: list[Prefix], kind: int = bpf.SOCKET_FILTER, protocol: int = socket.IPPROTO_UDP
) -> Probes:
    passed, dropped = _RESULTS[kind]
    mixed = [(source, passed) for source in allowed] + [(source, dropped) for source in denied]
    random.Random(0).shuffle(mixed)
    return Probes([_frame(source, protocol) for source, _ in mixed], bytes(result for _, result in mixed))


def half_listed(bench: Bench, listing: Listing, xdp: bool = False) -> Probes:
    size = bench.pick(12, 1) * BATCH
    return probes(listing.allowed(size), listing.denied(size), bpf.XDP if xdp else bpf.SOCKET_FILTER)


def case(name: str, program: bpf.Program, given: Probes, number: int) -> float:
    spent, results = loops.judge(program, batch(given.frames, number, BATCH))
    require(results == batch(given.results, number, BATCH), f"{name} gives a wrong verdict")
    return spent


def rotating(name: str, copies: Sequence[bpf.Program], given: Probes, number: int) -> float:
    """Another copy of the program in each round, so that one lucky place in memory cannot pass for a result."""
    return case(name, copies[number % len(copies)], given, number)


def net_times(
    bench: Bench, step: str, cases: Mapping[Key, Case], given: Probes, xdp: bool = False
) -> dict[Key, Samples]:
    """Nanoseconds a verdict, less those of a program that returns at once."""
    empty = programs.constant(0, bpf.XDP if xdp else bpf.SOCKET_FILTER)
    floor = partial(case, "the empty program", empty, Probes(given.frames, bytes(len(given.frames))))
    every: dict[Key | None, Case] = {None: floor}
    every.update(cases.items())
    times = bench.interleave(step, every, bench.pick(35, 7))
    return {name: times[name] - times[None] for name in cases}


def compare(
    bench: Bench, step: str, rivals: Mapping[str, bpf.Program], given: Probes, xdp: bool = False
) -> dict[str, Samples]:
    return net_times(bench, step, {name: partial(case, name, each, given) for name, each in rivals.items()}, given, xdp)
