"""What is left behind by many reloads and many starts."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

from alfwrapper.bpf.kernel_filter import owner_of
from alfwrapper.kernel import bpf, cgroups

from .. import commands, programs
from ..bench import PORT, Bench, lab, require
from ..lists import WORLD_ADDRESSES, Listing
from ..results import Samples, Section, Table, Target

_CAPABILITIES = ("bpf", "perfmon", "sys_admin", "net_admin", "dac_override")
_SETTLE = 1.5  # The kernel frees after a grace period, and a keeper ends when it next wakes.
_COUNTED = ("objects", "descriptors", "processes", "cgroups")
_HEAD = [
    "after",
    "BPF programs and maps",
    "their KiB",
    "processes",
    "their descriptors",
    "their private KiB",
    "cgroups",
]


class Usage(NamedTuple):
    objects: int
    kernel: int
    processes: int
    descriptors: int
    private: int
    cgroups: int


def _usage(user: int, cgroup: str) -> Usage:
    """BPF ids are host-wide. A filter's objects bear its owner's id, so a user of our own tells them apart."""
    time.sleep(_SETTLE)
    every: list[bpf.Map | bpf.Program] = [each for each in bpf.Map.every() if owner_of(each) == user]
    every += [each for each in bpf.Program.every() if owner_of(each) == user]
    processes = descriptors = private = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
            if int(status["Uid"].split()[0]) == user and "RssAnon" in status:
                descriptors += len(os.listdir(folder / "fd"))
                private += int(status["RssAnon"].split()[0])
                processes += 1
    kernel = sum(map(programs.kernel_memory, every)) // 1024
    return Usage(len(every), kernel, processes, descriptors, private, len(cgroups.ids(cgroup)) - 1)


def _repeat(
    bench: Bench, measure: Callable[[], Usage], what: str, step: Callable[[int], object]
) -> tuple[Table, list[Target]]:
    total = bench.pick(1000, 12)
    marks, seen = (2, total // 2, total), {}
    for number in range(1, total + 1):
        bench.progress.show(what, number / total)
        step(number)
        if number in marks:
            seen[number] = measure()
    first, last = seen[marks[0]], seen[total]
    require(first.objects and first.processes, "the running filter was not found")
    require(first.cgroups, "the running program has no cgroup of its own")
    handles = sum(getattr(last, each) - getattr(first, each) for each in _COUNTED)
    memory = (last.kernel + last.private) / (first.kernel + first.private)
    return Table(f"In use during {total:,} {what}", _HEAD, [[number, *usage] for number, usage in seen.items()]), [
        Target(
            f"{total:,} {what}: BPF objects, descriptors, processes and cgroups gained",
            Samples([handles]),
            "at most",
            0,
        ),
        Target(f"{total:,} {what}: times the memory at the start", Samples([memory]), "at most", 1.01),
    ]


def run(bench: Bench) -> Section:
    user = 2_000_000_000 + os.getpid()
    cgroup = str(bench.lab.cgroup(user))  # Each `run` makes its own below this one, with a process to remove it.
    how, measure = {"user": user, "caps": _CAPABILITIES, "before": lab.inside(cgroup)}, partial(_usage, user, cgroup)
    words = Listing.scattered(WORLD_ADDRESSES, 1000, False, bench.lab.folder).words
    feed = bench.lab.write("feed.txt", "\n".join(words))
    plain, kept = ("--deny-file", feed), ("--deny-file", feed, "--interface", "lo")

    def start(number: int, **how: object) -> None:
        """Every other start filters the whole program, and one in five has a keeper."""
        listen = ("--listen", PORT + 1) if number % 2 else ()
        bench.lab.ok("run", *listen, *(plain if number % 5 else kept), "--", "/bin/true", **how)

    def reload(number: int) -> None:
        """Between two lists of different sizes. Only the second has the denied client."""
        bench.lab.write(feed.name, "\n".join(words[:100] if number % 2 else [*words, commands.DENIED]))
        bench.lab.ok("reload", "web", **how)

    for number in (0, 1, 2, 5):  # Only root fills the compile cache.
        start(number)
    bench.lab.serve(*kept, **how)
    reloads, reload_targets = _repeat(bench, measure, "reloads", reload)
    commands.check_port("the reloaded filter")
    starts, start_targets = _repeat(bench, measure, "starts", lambda number: start(number, **how))
    return Section("Reloads and starts", [reloads, starts], reload_targets + start_targets)
