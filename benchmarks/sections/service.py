"""The filter on a service's cgroup, and the filters that the broker loads: established TCP, and verdicts on SYNs."""

from __future__ import annotations

import random
import socket
from functools import partial

from alfwrapper.kernel import bpf

from .. import contenders, judging, programs, services, streams
from ..bench import Bench, Case
from ..hosts import Host
from ..lists import LOCAL_SUBNETS, NEIGHBOUR_ADDRESSES, Listing, host_in
from ..results import Section, Table, Target, lowest
from ..services import MTU, ServerHost

_PLAIN, _FLOOR, _SOCKET_FLOOR = "unfiltered", "an empty ingress program on the cgroup", "an empty socket filter"
_ROOT, _BROKER = "loaded by root", "loaded as the broker does"
_ON_CGROUP = {loader: f"alfwrapper on the cgroup, {loader}" for loader in (_ROOT, _BROKER)}
_ON_SOCKET = {loader: f"alfwrapper on the socket, {loader}" for loader in (_ROOT, _BROKER)}
_TRIE, _NFT = "LPM trie on the cgroup, in both directions", "nftables with conntrack"


def _hosts(bench: Bench, listing: Listing) -> dict[str, Host]:
    def on_cgroup(name: str, setup: services.Setup) -> Host:
        return ServerHost(bench, name, setup)

    def on_socket(name: str, contender: contenders.Contender) -> Host:
        return ServerHost(bench, name, services.unfiltered, partial(contender, listing, True))

    baselines = [
        on_cgroup(_PLAIN, services.unfiltered),
        on_cgroup("unfiltered, as a control", services.unfiltered),
        on_cgroup(_FLOOR, partial(services.empty_programs, [bpf.INGRESS])),
        on_socket(_SOCKET_FLOOR, lambda _, tcp: contenders.open_socket(tcp, programs.constant(-1))),
    ]
    filters = [
        on_cgroup(_ON_CGROUP[_ROOT], partial(services.alfwrapper, listing.flags)),
        on_cgroup(_ON_CGROUP[_BROKER], partial(services.alfwrapper_hardened, listing.flags)),
        on_cgroup(_TRIE, partial(services.trie, listing)),
        on_socket(_NFT, contenders.nft_conntrack),
        on_socket(_ON_SOCKET[_ROOT], contenders.alfwrapper),
        on_socket(_ON_SOCKET[_BROKER], contenders.alfwrapper_hardened),
    ]
    for host in filters:
        host.check(listing)
    return {host.name: host for host in baselines + filters}


def _established(bench: Bench) -> tuple[Table, list[Target]]:
    listing = Listing.scattered(LOCAL_SUBNETS, 1000, True, bench.lab.folder)

    def receive(host: Host, number: int) -> float:
        chance = random.Random(number)
        return streams.transfer(*host.connect(host_in(chance.choice(listing.prefixes), chance)), MTU)

    cases = {name: partial(receive, host) for name, host in _hosts(bench, listing).items()}
    times = bench.interleave("established TCP", cases, bench.pick(1201, 15))
    shares = {name: times[_PLAIN] / spent for name, spent in times.items()}
    table = Table(
        f"A service receives over one IPv6 connection at MTU {MTU}, with 1,000 allowed subnets",
        ["filter", "Gbit per second of CPU", "share of unfiltered", "share of the empty ingress program"],
        [[name, 8 / spent, shares[name], times[_FLOOR] / spent] for name, spent in times.items()],
    )
    targets = []
    for loader, name in _ON_CGROUP.items():
        measure, lead = f"established TCP on a cgroup, {loader}", lowest(times[n] / times[name] for n in (_TRIE, _NFT))
        targets.append(Target(f"{measure}: share of an empty program", times[_FLOOR] / times[name], "at least", 0.99))
        targets.append(Target(f"{measure}: times the faster peer's throughput", lead, "above", 1))
    share = times[_SOCKET_FLOOR] / times[_ON_SOCKET[_BROKER]]
    targets.append(Target(f"established TCP on a socket, {_BROKER}: share of an empty filter", share, "at least", 0.99))
    return table, targets


def _verdicts(bench: Bench, listing: Listing, entries: str) -> tuple[Table, list[Target]]:
    size = bench.pick(12, 1) * judging.BATCH
    sources, cases = (listing.allowed(size), listing.denied(size)), dict[tuple[str, str], Case]()
    for variant, kind in (("tcp", bpf.SOCKET_FILTER), ("ingress", bpf.CGROUP_SKB)):
        given = judging.probes(*sources, kind, socket.IPPROTO_TCP)
        for loader in (_ROOT, _BROKER):
            copies = programs.copies(listing.flags, variant, hardened=loader == _BROKER)[1]
            cases[loader, variant] = partial(judging.rotating, f"the {variant} filter, {loader}", copies, given)
    times = judging.net_times(bench, "SYNs", cases, given)
    ratios = {loader: times[loader, "ingress"] / times[loader, "tcp"] for loader in (_ROOT, _BROKER)}
    table = Table(
        f"A whole verdict on a TCP SYN at {entries}, with half of the sources allowed",
        ["filter", "on a socket, ns", "on a cgroup, ns", "ratio"],
        [[loader, times[loader, "tcp"], times[loader, "ingress"], ratio] for loader, ratio in ratios.items()],
    )
    measure = f"a verdict on a cgroup at {entries}, TCP SYN: times the socket filter's"
    return table, [Target(measure, ratios[_ROOT], "at most", 1)]


def run(bench: Bench) -> Section:
    size, folder = bench.pick(100_000, 5000), bench.lab.folder
    parts = [
        _established(bench),
        _verdicts(bench, Listing.scattered(LOCAL_SUBNETS, 23, True, folder), "23 IPv6 subnets"),
        _verdicts(bench, Listing.scattered(NEIGHBOUR_ADDRESSES, size, True, folder), f"{size:,} IPv4 addresses"),
    ]
    return Section("A whole service", [table for table, _ in parts], [each for _, some in parts for each in some])
