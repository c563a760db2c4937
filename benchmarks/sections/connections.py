"""New connections from many allowed sources: the handshake is where the rules do their work."""

from __future__ import annotations

import socket
from functools import partial

from alfwrapper.knock import keys

from .. import contenders, loops, programs
from ..bench import Bench
from ..hosts import Host
from ..lists import LOCAL_SUBNETS, Listing, batch
from ..results import Section, Table, Target

_BATCH = 200
_ALL, _FLOOR = "alfwrapper, all stock rules", "reading the source, and nothing else"


def run(bench: Bench) -> Section:
    listing = Listing.scattered(LOCAL_SUBNETS, 1000, True, bench.lab.folder)
    key = str(bench.lab.folder / "bench.key")
    keys.generate(key)

    def everything(listing: Listing, tcp: bool) -> socket.socket:
        rules = {
            "Deny": "192.0.2.0/24", "Interface": "lo", "MAC": "00:00:00:00:00:00", "Rate": "1000/s",
            "Knock": "7000,9000,8000", "KnockSourcePorts": "7100,9100,8100", "KnockKeyFile": key,
        }  # fmt: skip
        return contenders.wrapped([*listing.flags, *rules.items()], tcp)

    filters: dict[str, contenders.Contender] = {
        "alfwrapper, address rules": contenders.alfwrapper,
        _ALL: everything,
        "LPM trie": contenders.trie,
        "nftables set": contenders.nft_set,
        "nftables conntrack": contenders.nft_conntrack,
        "ipset": contenders.ipset,
    }
    every = {"unfiltered": contenders.unfiltered, "unfiltered, as a control": contenders.unfiltered, **filters}
    every[_FLOOR] = lambda _, tcp: contenders.open_socket(tcp, programs.reading_only(True))
    hosts = {name: Host(bench, name, partial(contender, listing, True)) for name, contender in every.items()}
    for name in filters:
        hosts[name].check(listing)
    sources = [source.packed for source in listing.allowed(10 * _BATCH)]

    def connect(host: Host, number: int) -> float:
        with host.namespace.entered():
            loops.handshakes(host.service, batch(sources, number + 1, _BATCH)[:20])  # Warms the caches.
            return loops.handshakes(host.service, batch(sources, number, _BATCH))

    times = bench.interleave("connecting", {name: partial(connect, hosts[name]) for name in hosts}, bench.pick(301, 15))
    table = Table(
        f"Connect, accept and reset over IPv6 loopback, from {len(sources):,} sources in 1,000 allowed subnets",
        ["filter", "connections per second of CPU", "share of unfiltered"],
        [[name, 1e9 / spent, times["unfiltered"] / spent] for name, spent in times.items()],
    )
    measure = "new connections with all stock rules on: share of a filter that only reads the source"
    target = Target(measure, times[_FLOOR] / times[_ALL], "at least", 0.97)
    return Section("New connections", [table], [target])
