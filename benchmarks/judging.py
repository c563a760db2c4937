"""Times programs on varied packets without sending any, and holds every verdict against the expected one."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from alfwrapper.kernel import bpf
from alfwrapper.parsing.prefixes import Prefix

from . import loops, programs
from .bench import Bench, Case, frames, require
from .lists import Listing, batch
from .results import Samples

BATCH = 4096
_SOCKET_PASS = 0xFF


class Probes(NamedTuple):
    frames: Sequence[bytes]
    results: Sequence[int]


def probes(allowed: list[Prefix], denied: list[Prefix], xdp: bool = False) -> Probes:
    passed, dropped = (programs.XDP_PASS, programs.XDP_DROP) if xdp else (_SOCKET_PASS, 0)
    mixed = [(source, passed) for source in allowed] + [(source, dropped) for source in denied]
    random.Random(0).shuffle(mixed)
    return Probes([frames.frame(source) for source, _ in mixed], bytes(result for _, result in mixed))


def half_listed(bench: Bench, listing: Listing, xdp: bool = False) -> Probes:
    size = bench.pick(12, 1) * BATCH
    return probes(listing.allowed(size), listing.denied(size), xdp)


def case(name: str, program: bpf.Program, given: Probes, number: int) -> float:
    spent, results = loops.judge(program, batch(given.frames, number, BATCH))
    require(results == batch(given.results, number, BATCH), f"{name} gives a wrong verdict")
    return spent


def net_times(
    bench: Bench, step: str, cases: Mapping[str, Case], given: Probes, xdp: bool = False
) -> dict[str, Samples]:
    """Nanoseconds a verdict, less those of a program that returns at once."""
    empty = programs.constant(0, bpf.XDP if xdp else bpf.SOCKET_FILTER)
    floor = partial(case, "the empty program", empty, Probes(given.frames, bytes(len(given.frames))))
    times = bench.interleave(step, {"": floor, **cases}, bench.pick(35, 5))
    return {name: times[name] - times[""] for name in cases}


def compare(
    bench: Bench, step: str, rivals: Mapping[str, bpf.Program], given: Probes, xdp: bool = False
) -> dict[str, Samples]:
    return net_times(bench, step, {name: partial(case, name, each, given) for name, each in rivals.items()}, given, xdp)
