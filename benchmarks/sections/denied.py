"""What a denied datagram costs the host, from the sender's system call to the drop."""

from __future__ import annotations

from functools import partial

from .. import contenders, programs
from ..bench import Bench
from ..hosts import LinkedHost, datagram
from ..lists import NEIGHBOUR_ADDRESSES, NEIGHBOUR_PREFIXES, Listing, batch
from ..results import Samples, Section, Table, Target

_BATCH = 2048
_FLOOR = "a socket filter that drops everything unread"
_READING = "a socket filter that reads the source, and drops everything"
_CONTENDERS: dict[str, contenders.Contender] = {
    "alfwrapper": contenders.alfwrapper,
    "LPM trie": contenders.trie,
    "ipset": contenders.ipset,
    "nftables set": contenders.nft_set,
}
# Each list's shape, what the peers store it in, and the targets. A hash waits for memory once, as alfwrapper does.
_LISTS = {
    "prefixes": (NEIGHBOUR_PREFIXES, "hash:net and an interval set", {"ipset": 1 / 3, "nftables set": 1 / 5}),
    "single addresses": (NEIGHBOUR_ADDRESSES, "hash:ip and a hash set", {"ipset": 1.0, "nftables set": 1.0}),
}


def drop_times(bench: Bench, step: str, setups: dict[str, tuple[LinkedHost, Listing]]) -> dict[str, Samples]:
    """Each host gets datagrams from all over its deny list."""
    listings = {listing for _, listing in setups.values()}
    pools = {each: list(map(datagram, each.denied(bench.pick(48, 2) * _BATCH))) for each in listings}

    def drop(host: LinkedHost, listing: Listing, number: int) -> float:
        return host.drop(batch(pools[listing], number, _BATCH))

    return bench.interleave(step, {name: partial(drop, *setup) for name, setup in setups.items()}, bench.pick(151, 7))


def run(bench: Bench) -> Section:
    size = bench.pick(100_000, 5000)
    floors = {
        name: LinkedHost(bench, name, partial(contenders.open_socket, False, program))
        for name, program in ((_FLOOR, programs.constant(0)), (_READING, programs.reading_only(False)))
    }
    tables, targets = [], []
    for entries, (shape, structures, shares) in _LISTS.items():
        listing = Listing.scattered(shape, size, False, bench.lab.folder)
        hosts = {name: LinkedHost(bench, name, partial(each, listing, False)) for name, each in _CONTENDERS.items()}
        for host in hosts.values():
            host.check(listing)
        times = drop_times(bench, entries, {name: (host, listing) for name, host in {**floors, **hosts}.items()})
        added = {name: spent - times[_FLOOR] for name, spent in times.items()}
        tables.append(
            Table(
                f"CPU for a denied IPv4 datagram over a veth, at {size:,} {entries} (the peers use {structures})",
                ["filter", "ns, with the sending", "added ns", "times alfwrapper's whole cost"],
                [[name, spent, added[name], spent / times["alfwrapper"]] for name, spent in times.items()],
            )
        )
        for peer, share in shares.items():
            measure = f"a denied packet at {size:,} {entries}, beyond reading the source: share of the {peer}'s cost"
            targets.append(Target(measure, (times["alfwrapper"] - times[_READING]) / added[peer], "at most", share))
    return Section("Denied packets", tables, targets)
