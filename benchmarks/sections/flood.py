"""Allowed clients, while another CPU sends a fixed number of denied SYNs as fast as it can."""

from __future__ import annotations

import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Callable

from alfwrapper.addresses.prefixes import Prefix

from .. import contenders, loops
from ..bench import Bench, require
from ..hosts import LinkedHost, syn
from ..lists import NEIGHBOUR_PREFIXES, Listing
from ..results import Samples, Section, Table, Target

_IN_TIME = 0.5  # Shorter than TCP's first retransmission, so one lost packet fails a client.
_QUIET_VISITS = 200


class Trial:
    def __init__(self, bench: Bench, host: LinkedHost, clients: list[Prefix], syns: list[bytes]) -> None:
        self._cpu, self._host, self._clients, self._syns = bench.cpus[0], host, clients, syns
        self.tried = self.served = 0
        self.quiet, self.slowest, self.rate = Samples(), Samples(), Samples()

    def _visit(self, source: Prefix) -> float | None:
        """Microseconds to connect, ask and be answered."""
        start = time.perf_counter()
        try:
            client, server = self._host.connect(source, _IN_TIME)
            with server, client:
                for sender, receiver in ((client, server), (server, client)):
                    sender.send(b"ping")
                    receiver.settimeout(_IN_TIME)
                    require(receiver.recv(4) == b"ping", f"{self._host.name} garbles a connection")
        except socket.timeout:
            return None
        return (time.perf_counter() - start) * 1e6

    def _visits(self, go_on: Callable[[int], bool]) -> list[float | None]:
        found: list[float | None] = []
        while not found or go_on(len(found)):
            found.append(self._visit(self._clients[len(found) % len(self._clients)]))
        return found

    def _flood(self) -> float:
        os.sched_setaffinity(0, [self._cpu])
        start = time.perf_counter()
        loops.inject(self._host.wire, self._syns)
        return len(self._syns) / (time.perf_counter() - start)

    def __call__(self, number: int) -> float:
        quiet = self._visits(lambda done: done < _QUIET_VISITS)
        self.quiet.values.append(statistics.median(each or _IN_TIME * 1e6 for each in quiet))
        with ThreadPoolExecutor(1) as pool:
            flood = pool.submit(self._flood)
            visits = self._visits(lambda _: not flood.done())
        self.tried += len(visits)
        self.served += len(visits) - visits.count(None)
        waits = sorted(each or _IN_TIME * 1e6 for each in visits)
        self.rate.values.append(flood.result())
        self.slowest.values.append(waits[len(waits) * 99 // 100])
        return statistics.median(waits)


def _answers(host: LinkedHost, source: Prefix) -> bool:
    def segments() -> int:
        with host.clients.entered(), open("/proc/thread-self/net/snmp") as file:
            names, counts = (line.split() for line in file if line.startswith("Tcp:"))
        return int(counts[names.index("InSegs")])

    before = segments()
    host.wire.send(syn(source))
    time.sleep(0.05)
    return segments() > before


def run(bench: Bench) -> Section:
    listing = Listing.scattered(NEIGHBOUR_PREFIXES, 1000, True, bench.lab.folder)
    syns, rounds = list(map(syn, listing.denied(50_000))) * bench.pick(4, 1), bench.pick(5, 2)
    filters: dict[str, contenders.Contender] = {
        "alfwrapper": contenders.alfwrapper,
        "nftables set": contenders.nft_set,
        "nftables conntrack": contenders.nft_conntrack,
    }
    trials = {}
    for name, contender in filters.items():
        host = LinkedHost(bench, name, partial(contender, listing, True))
        host.check(listing)
        require(_answers(host, listing.allowed(1)[0]), f"{name} ignores the flood's kind of SYN from an allowed source")
        require(not _answers(host, listing.denied(1)[0]), f"{name} answers a denied SYN")
        trials[name] = Trial(bench, host, listing.allowed(1000), syns)
    waits = bench.interleave("flooding", trials, rounds, warm=False)
    table = Table(
        f"Allowed clients during {rounds} floods of {len(syns):,} denied SYNs over a veth",
        ["filter", "SYNs a second", "clients", "served", "µs a client", "times the quiet wait", "99th percentile, µs"],
        [
            [name, each.rate, each.tried, each.served, waits[name], waits[name] / each.quiet, each.slowest]
            for name, each in trials.items()
        ],
    )
    lost = Samples([trials["alfwrapper"].tried - trials["alfwrapper"].served])
    return Section("A flood of denied SYNs", [table], [Target("allowed clients lost in a flood", lost, "at most", 0)])
