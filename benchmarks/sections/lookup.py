"""Address rules against the kernel's LPM trie, on made-up lists and on published ones."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from functools import partial

from alfwrapper.addresses.lists import read_list
from alfwrapper.addresses.prefixes import BITS, Prefix
from alfwrapper.bpf import buckets, layouts
from alfwrapper.rules import ranges
from alfwrapper.systemd.origin import Origin

from .. import judging, programs
from ..bench import Bench
from ..lists import WORLD, Listing
from ..results import Panel, Plot, Samples, Section, Table, Target, lowest

_OURS, _TRIE = "alfwrapper", "LPM trie"
_HEAD = ["list", "prefixes", f"{_OURS}, ns", f"{_TRIE}, ns", "times as fast"]
_PARTS_HEAD = [
    "list", "sources in crowded buckets", "steps of their search", "their verdict, ns", "any other's, ns",
    "both mixed, ns", "a verdict at one prefix, ns", "times as fast, if the search were free",
]  # fmt: skip


def _compare(bench: Bench, step: str, listing: Listing) -> tuple[Samples, Samples]:
    bench.progress.show(f"loading {step}")
    loaded = programs.product(listing.flags)
    rivals = {_OURS: loaded.programs["tcp"], _TRIE: programs.trie(listing)}
    times = judging.compare(bench, step, rivals, judging.half_listed(bench, listing))
    return times[_OURS], times[_TRIE]


def _published(bench: Bench) -> Iterator[tuple[str, Listing]]:
    for path in sorted(bench.lists.iterdir()) if bench.lists else ():
        if path.suffix in (".txt", ".json"):
            for version, codes in read_list(str(path)).codes.items():
                if prefixes := [Prefix(version, code >> 8, code & 0xFF) for code in codes]:
                    yield f"{path.name}, IPv{version}", Listing(prefixes, WORLD[version].within, True, bench.lab.folder)


def _search_steps(table: buckets.Buckets, source: Prefix) -> int:
    """0 unless its bucket is crowded."""
    size = buckets.SLOT_SIZE[source.version]
    number = (source.network >> BITS[source.version] - 8 * size >> table.shift) - table.base + 1
    at = min(max(number, 0), table.inner + 1) * layouts.SLOTS * size
    crowded = table.slots[at] == layouts.CROWDED
    return math.ceil(math.log2(layouts.Spill.from_buffer_copy(table.slots, at).count)) if crowded else 0


def _parts(bench: Bench, name: str, listing: Listing) -> list[object]:
    """A verdict at one prefix is what would be left if the length of a list cost nothing."""
    bench.progress.show(f"sorting the sources of {name}")
    table = buckets.build(ranges.of(Origin(listing.flags).read())[listing.version])
    size = bench.pick(12, 1) * judging.BATCH
    sides = listing.allowed(size), listing.denied(size)
    steps = {source: _search_steps(table, source) for side in sides for source in side}
    searches = [steps[source] for side in sides for source in side if steps[source]]
    single = Listing(listing.prefixes[:1], listing.within, True, bench.lab.folder)
    ours, every = programs.product(listing.flags).programs["tcp"], judging.probes(*sides)

    def only(crowded: bool) -> judging.Probes:
        allowed, denied = ([source for source in side if bool(steps[source]) == crowded] for side in sides)
        return judging.probes(allowed, denied)

    runs = {
        "crowded": (ours, only(crowded=True)),
        "other": (ours, only(crowded=False)),
        "mixed": (ours, every),
        "single": (programs.product(single.flags).programs["tcp"], judging.half_listed(bench, single)),
        _TRIE: (programs.trie(listing), every),
    }
    cases = {key: partial(judging.case, key, *each) for key, each in runs.items() if each[1].frames}
    times = judging.net_times(bench, f"parts of {name}", cases, every)
    crowding = f"{len(searches) / (2 * size):.0%}", f"{statistics.fmean(searches):.1f}" if searches else ""
    verdicts = (times.get(key, "") for key in ("crowded", "other", "mixed", "single"))
    return [name, *crowding, *verdicts, times[_TRIE] / times["single"]]


def run(bench: Bench) -> Section:
    sizes = bench.pick((23, 1000, 100_000, 1_000_000), (23, 1000, 10_000))
    rows, panels, targets = [], [], []
    for version, shape in WORLD.items():
        panel = Panel(f"IPv{version}", {_OURS: {}, _TRIE: {}})
        for size in sizes:
            listing = Listing.scattered(shape, size, True, bench.lab.folder)
            ours, trie = _compare(bench, f"{size:,} IPv{version} prefixes", listing)
            panel.curves[_OURS][size], panel.curves[_TRIE][size] = ours, trie
            rows.append([panel.title, size, ours, trie, trie / ours])
            if size in sizes[2:]:
                measure = f"{size:,} IPv{version} prefixes: times as fast as the LPM trie"
                targets.append(Target(measure, trie / ours, "at least", 4))
        panels.append(panel)
    tables = [Table("A whole verdict on random prefixes, with half of the sources listed", _HEAD, rows)]

    published = dict(_published(bench))
    real = [(name, len(listing.prefixes), *_compare(bench, name, listing)) for name, listing in published.items()]
    if real:
        tables.append(Table("The same on published lists", _HEAD, [[*row, row[3] / row[2]] for row in real]))
        parts = [_parts(bench, name, listing) for name, listing in published.items()]
        tables.append(Table("Where the time goes on published lists", _PARTS_HEAD, parts))
        worst = lowest(trie / ours for _, _, ours, trie in real)
        targets.append(Target("the worst published list: times as fast as the LPM trie", worst, "at least", 3))
    return Section("Address lookup", tables, targets, [Plot("lookup", "prefixes", "ns a verdict", panels, True)])
