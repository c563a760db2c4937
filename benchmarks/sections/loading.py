"""From a file of single IPv4 addresses to a list in the kernel: time, and memory on both sides."""

from __future__ import annotations

import re

from alfwrapper.addresses.prefixes import parse_address
from alfwrapper.enforce import running

from .. import commands, contenders, programs
from ..bench import Bench, tool
from ..lists import WORLD_ADDRESSES, Listing
from ..results import Samples, Section, Table, Target

_OURS, _IPSET, _NFT = "alfwrapper", "`ipset restore`", "`nft -f`"


class Load:
    """One contender and one list. Making it proves, once, that what the command loads filters."""

    def __init__(self, bench: Bench, name: str, listing: Listing) -> None:
        bench.progress.show(f"checking {name} with {len(listing.prefixes):,} entries")
        self._bench = bench
        self.peak, self.kernel = Samples(), Samples()
        self._undo: tuple[str, ...] = ()
        with bench.lab.namespace().entered():
            self._command = {_OURS: self._ours, _IPSET: self._ipset, _NFT: self._nft}[name](listing)

    def _ours(self, listing: Listing) -> list[object]:
        service = self._bench.lab.serve("--deny-file", listing.file)
        commands.check_port(_OURS)
        self.kernel.values.append(sum(map(programs.kernel_memory, running.find("web").loaded.maps.values())) / 1e6)
        service.stop()
        return commands.launcher(self._bench, "--deny-file", listing.file)

    def _ipset(self, listing: Listing) -> list[object]:
        with contenders.ipset(listing, True):
            commands.check_port(_IPSET)
        self.kernel.values += [int(size) / 1e6 for size in re.findall(r"memory: (\d+)", tool("ipset", "list", "-t"))]
        self._undo = ("ipset", "destroy", "listed")
        return [
            "ipset",
            "restore",
            "-f",
            self._bench.lab.write(f"{listing.file.stem}.ipset", contenders.ipset_text(listing)),
        ]

    def _nft(self, listing: Listing) -> list[object]:
        with contenders.nft_set(listing, True):
            commands.check_port(_NFT)
        self._undo = ("nft", "delete", "table", "ip", "bench")
        text = f"table ip bench {{\n{contenders.nft_set_text(listing)}\n}}\n"
        return ["nft", "-f", self._bench.lab.write(f"{listing.file.stem}.nft", text)]

    def __call__(self, number: int) -> float:
        cost = commands.cost(self._bench, self._command)
        if self._undo:
            tool(*self._undo)
        self.peak.values.append(cost.megabytes)
        return cost.seconds


def _listing(bench: Bench, size: int) -> Listing:
    """The last entry is one that a packet may come from."""
    listing = Listing.scattered(WORLD_ADDRESSES, size - 1, False, bench.lab.folder)
    listing.prefixes.append(parse_address(commands.DENIED))
    return listing


def run(bench: Bench) -> Section:
    tenth, feed, large = bench.pick((100_000, 120_430, 1_000_000), (2000, 12_043, 20_000))
    plan = {tenth: [_OURS], feed: [_OURS, _IPSET, _NFT], large: [_OURS, _IPSET]}
    loads = {}
    for size, names in plan.items():
        listing = _listing(bench, size)
        loads.update({(name, size): Load(bench, name, listing) for name in names})
    times = bench.interleave("loading", loads, bench.pick(5, 2), warm=False)
    table = Table(
        "Loading a list of single IPv4 addresses. alfwrapper's time includes its launch",
        ["command", "entries", "seconds", "times alfwrapper's", "peak MB in the process", "MB in the kernel"],
        [
            [*key, times[key], times[key] / times[_OURS, key[1]], load.peak, load.kernel if load.kernel.values else ""]
            for key, load in loads.items()
        ],
    )
    small, big = loads[_OURS, tenth], loads[_OURS, large]
    targets = [
        *(
            Target(
                f"loading {size:,} entries: share of {_IPSET}'s time",
                times[_OURS, size] / times[_IPSET, size],
                "under",
                1,
            )
            for size in (feed, large)
        ),
        Target(f"{large:,} entries: peak MB in the process", big.peak, "under", 300),
        Target(
            f"{large:,} entries: share of ipset's kernel memory", big.kernel / loads[_IPSET, large].kernel, "under", 1
        ),
        Target("ten times the list: times the time", times[_OURS, large] / times[_OURS, tenth], "at most", 12),
        Target("ten times the list: times the memory in the process", big.peak / small.peak, "at most", 12),
        Target("ten times the list: times the memory in the kernel", big.kernel / small.kernel, "at most", 12),
    ]
    return Section("Loading lists", [table], targets)
