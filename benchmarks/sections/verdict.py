"""Single verdicts: beside the linear filter, on a forged token, and with and without a watcher."""

from __future__ import annotations

import os
import random
import struct
from functools import partial

from alfwrapper.addresses.prefixes import Prefix
from alfwrapper.bpf import layouts, stock
from alfwrapper.bpf.compiler import compile_filter
from alfwrapper.bpf.kernel_filter import KernelFilter
from alfwrapper.enforce.events import Feed
from alfwrapper.files import shipped
from alfwrapper.kernel import bpf
from alfwrapper.knock import keys, token

from .. import judging, loops, programs
from ..bench import Bench, Case, frames, require
from ..lists import LOCAL_SUBNETS, Listing, host_in
from ..results import Section, Table, Target

_POOL = 4 * judging.BATCH


def _count(loaded: KernelFilter, reason: str) -> int:
    per_cpu = loaded["counters"].get(struct.pack("=I", layouts.REASONS.index(reason))) or b""
    return sum(memoryview(per_cpu).cast("Q"))


def _against_linear(bench: Bench, listing: Listing) -> tuple[Table, Target]:
    loaded = programs.product(listing.flags)
    mixed, unlisted = judging.half_listed(bench, listing), judging.probes([], listing.denied(_POOL))
    linear, worst = programs.linear_subnets(listing), "linear filter, none listed: its worst case"
    floor = "reading the source, and nothing else"
    rivals = {
        "alfwrapper, half of the sources listed": (loaded.programs["tcp"], mixed),
        "alfwrapper, none listed": (loaded.programs["tcp"], unlisted),
        "LPM trie, half listed": (programs.trie(listing), mixed),
        "linear filter, half listed": (linear, mixed),
        worst: (linear, unlisted),
        floor: (programs.reading_only(False), unlisted),
    }
    cases = {name: partial(judging.case, name, *rival) for name, rival in rivals.items()}
    times = judging.net_times(bench, "23 subnets", cases, mixed)
    rows = [[name, spent, spent / times[worst]] for name, spent in times.items()]
    share = (times[next(iter(rivals))] - times[floor]) / (times[worst] - times[floor])
    measure = "a verdict at 23 subnets, beyond reading the source: share of the linear filter's worst case"
    return (
        Table("A whole verdict at 23 IPv6 subnets", ["filter", "ns", "share of the worst case"], rows),
        Target(measure, share, "at most", 0.1),
    )


def _knock(payload: bytes, chance: random.Random) -> bytes:
    """A test run shows the filter the IP header where the TCP header belongs. There, a source in 127.2.0.0/16
    reads as a SYN with 28 bytes of header, and the packet's length of 28 as its port."""
    frame: bytes = frames.frame(host_in(Prefix(4, 0x7F020000, 16), chance))
    return frame + payload


def _forged(bench: Bench) -> tuple[Table, Target]:
    path, chance = bench.lab.folder / "bench.key", random.Random(0)
    key = keys.generate(str(path))
    loaded = programs.product([("KnockKeyFile", str(path))])
    program = loaded.programs["tcp"]
    signers = {"forged": "a known key's id and a wrong signature", "unknown_key": "an unknown key"}
    cases: dict[str, Case] = {}
    for reason, name in signers.items():
        made = [token.make(key if reason == "forged" else keys.Key("", os.urandom(32)), 28) for _ in range(_POOL)]
        given = judging.Probes([_knock(each[:-16] + os.urandom(16), chance) for each in made], bytes(_POOL))
        loops.judge(program, given.frames)
        require(_count(loaded, reason) == _POOL, f"tokens with {name} are not counted as {reason}")
        cases[name] = partial(judging.case, name, program, given)
    times = judging.net_times(bench, "forged tokens", cases, given)

    genuine = _knock(token.make(key, 28), chance)
    plain = genuine[:-64]
    passes = [bool(program.test_run(frame)[0]) for frame in (plain, genuine, plain)]
    require(passes == [False, False, True], "a genuine token does not open the port")
    return (
        Table("Rejecting a signed knock", ["token", "ns"], list(times.items())),
        Target("rejecting a forged token, ns", times[signers["forged"]], "under", 1000),
    )


def _without_events(loaded: KernelFilter) -> bpf.Program:
    """Reasons up to ALF_R_UNPARSED are never reported. With that at the top, the compiler drops the reporting."""
    defines = {"ALF_TCP": 1, "ALF_HARDENED": 0, "ALF_CHAINED": 0}
    header = stock.header() + "\n#undef ALF_R_UNPARSED\n#define ALF_R_UNPARSED -1"
    image = compile_filter(os.path.join(shipped.folder("filters"), "socket.c"), defines, layouts=header)
    compiled = stock.switched(image, ())
    used = {name: loaded[name].fd for _, name in compiled.uses}
    require(not used.keys() & {"watch", "events"}, "the build without events still has them")
    return bpf.Program.load("silent", bpf.SOCKET_FILTER, compiled.patched(used))


def _watched(loaded: KernelFilter, given: judging.Probes, number: int) -> float:
    feed = Feed(loaded)
    spent = judging.case("the watched filter", loaded.programs["tcp"], given, number)
    require(number or any(feed.take()), "the watcher hears nothing")
    return spent


def _events(bench: Bench, listing: Listing) -> tuple[Table, Target]:
    given, idle = judging.probes([], listing.denied(_POOL)), programs.product(listing.flags)
    absent, unwatched = "compiled out", "no one watches"
    loaders = {
        absent: partial(_without_events, idle),
        "compiled out, as a control": partial(_without_events, idle),
        unwatched: partial(frames.LOADER.program, idle, "tcp"),
    }
    # The difference is as small as that between two loads of one program, so each round gets its own.
    copies = {name: [load() for _ in range(bench.pick(36, 2))] for name, load in loaders.items()}
    cases = {
        **{name: partial(judging.rotating, name, each, given) for name, each in copies.items()},
        "watched, mostly over the limit on events": partial(_watched, programs.product(listing.flags), given),
    }
    times = judging.net_times(bench, "events", cases, given)
    rows = [[name, spent, spent - times[absent]] for name, spent in times.items()]
    return (
        Table("What events add to a drop", ["events", "ns", "added ns"], rows),
        Target("events while no one watches: added ns a drop", times[unwatched] - times[absent], "under", 5),
    )


def run(bench: Bench) -> Section:
    listing = Listing.scattered(LOCAL_SUBNETS, 23, True, bench.lab.folder)
    parts = [_against_linear(bench, listing), _forged(bench), _events(bench, listing)]
    return Section("Single verdicts", [table for table, _ in parts], [target for _, target in parts])
