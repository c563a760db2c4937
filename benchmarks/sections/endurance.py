"""What is left behind by many reloads and many starts."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, NamedTuple

from alfwrapper.bpf.kernel_filter import owner_of
from alfwrapper.kernel import bpf

from .. import commands, programs
from ..bench import PORT, Bench, require
from ..lists import WORLD_ADDRESSES, Listing
from ..results import Samples, Section, Table, Target

_CAPABILITIES = ("bpf", "perfmon", "sys_admin", "net_admin", "dac_override")
_SETTLE = 1.5  # The kernel frees after a grace period, and a keeper ends when it next wakes.
_HEAD = ["after", "BPF programs and maps", "their KiB", "processes", "their descriptors", "their private KiB"]


class Held(NamedTuple):
    objects: int
    kernel: int
    processes: int
    descriptors: int
    private: int


def _held(user: int) -> Held:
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
    return Held(len(every), sum(map(programs.kernel_memory, every)) // 1024, processes, descriptors, private)


def _repeat(bench: Bench, user: int, what: str, step: Callable[[int], object]) -> tuple[Table, list[Target]]:
    total = bench.pick(1000, 12)
    marks, seen = (2, total // 2, total), {}
    for number in range(1, total + 1):
        bench.progress.show(what, number / total)
        step(number)
        if number in marks:
            seen[number] = _held(user)
    first, last = seen[marks[0]], seen[total]
    require(first.objects and first.processes, "the running filter was not found")
    handles = last.objects + last.descriptors - first.objects - first.descriptors
    memory = (last.kernel + last.private) / (first.kernel + first.private)
    return Table(f"Held over {total:,} {what}", _HEAD, [[number, *held] for number, held in seen.items()]), [
        Target(f"{total:,} {what}: descriptors and BPF objects gained", Samples([handles]), "at most", 0),
        Target(f"{total:,} {what}: times the memory at the start", Samples([memory]), "at most", 1.01),
    ]


def run(bench: Bench) -> Section:
    user = 2_000_000_000 + os.getpid()
    how = {"user": user, "caps": _CAPABILITIES}
    words = Listing.scattered(WORLD_ADDRESSES, 1000, False, bench.lab.folder).words
    feed = bench.lab.write("feed.txt", "\n".join(words))
    plain, kept = ("--deny-file", feed), ("--deny-file", feed, "--interface", "lo")

    def start(number: int, **how: object) -> None:
        bench.lab.ok("run", "--listen", PORT + 1, *(plain if number % 10 else kept), "--", "/bin/true", **how)

    def reload(number: int) -> None:
        """Between two lists of different sizes. Only the second has the denied client."""
        bench.lab.write(feed.name, "\n".join(words[:100] if number % 2 else [*words, commands.DENIED]))
        bench.lab.ok("reload", "web", **how)

    for number in (0, 1):  # Only root fills the compile cache.
        start(number)
    bench.lab.serve(*kept, **how)
    reloads, reload_targets = _repeat(bench, user, "reloads", reload)
    commands.check_port("the reloaded filter")
    starts, start_targets = _repeat(bench, user, "starts", lambda number: start(number, **how))
    return Section("Reloads and starts", [reloads, starts], reload_targets + start_targets)
