"""Address rules against the kernel's LPM trie, on made-up lists and on published ones."""

from __future__ import annotations

from collections.abc import Iterator

from alfwrapper.addresses.lists import read_list
from alfwrapper.addresses.prefixes import Prefix

from .. import judging, programs
from ..bench import Bench
from ..lists import WORLD, Listing
from ..results import Panel, Plot, Samples, Section, Table, Target, lowest

_OURS, _TRIE = "alfwrapper", "LPM trie"
_HEAD = ["list", "prefixes", f"{_OURS}, ns", f"{_TRIE}, ns", "times as fast"]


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

    real = [(name, len(listing.prefixes), *_compare(bench, name, listing)) for name, listing in _published(bench)]
    if real:
        tables.append(Table("The same on published lists", _HEAD, [[*row, row[3] / row[2]] for row in real]))
        worst = lowest(trie / ours for _, _, ours, trie in real)
        targets.append(Target("the worst published list: times as fast as the LPM trie", worst, "at least", 3))
    return Section("Address lookup", tables, targets, [Plot("lookup", "prefixes", "ns a verdict", panels, True)])
