"""Outgoing rules: the connections that a service opens, and their throughput once they are established."""

from __future__ import annotations

from functools import partial

from alfwrapper.addresses.prefixes import Prefix
from alfwrapper.kernel import bpf

from .. import loops, services, streams
from ..bench import PORT, Bench
from ..lists import LOCAL_SUBNETS, Listing, batch
from ..results import Samples, Section, Table, Target, lowest
from ..services import MTU, ClientHost

_BATCH = 100
_PLAIN, _FLOOR = "unfiltered", "empty ingress and connect programs"
_INCOMING, _SHORT = "alfwrapper with incoming rules only", "alfwrapper with one prefix that holds all destinations"
_ALL_HOOKS = "empty ingress, connect and egress programs"
_OURS, _BROKER = "alfwrapper", "alfwrapper, loaded as the broker does"
_TRIE, _NFT, _CONNTRACK = "LPM trie in both directions", "nftables output chain", "the same with conntrack"


def _hosts(bench: Bench, listing: Listing) -> dict[str, ClientHost]:
    incoming = [("Allow", "192.0.2.0/24")]
    both = [*incoming, ("ConnectAllow", f"{' '.join(listing.words)} port {PORT}")]
    baselines: dict[str, services.Setup] = {
        _PLAIN: services.unfiltered,
        "unfiltered, as a control": services.unfiltered,
        _FLOOR: partial(services.empty_programs, [bpf.INGRESS, bpf.CONNECT6]),
        _ALL_HOOKS: partial(services.empty_programs, [bpf.INGRESS, bpf.CONNECT6, bpf.EGRESS]),
        _INCOMING: partial(services.alfwrapper, incoming),
        _SHORT: partial(services.alfwrapper, [*incoming, ("ConnectAllow", f"{listing.within} port {PORT}")]),
    }
    filters: dict[str, services.Setup] = {
        _OURS: partial(services.alfwrapper, both),
        _BROKER: partial(services.alfwrapper_hardened, both),
        _TRIE: partial(services.trie, listing),
        _NFT: partial(services.nft_output, listing, conntrack=False),
        _CONNTRACK: partial(services.nft_output, listing, conntrack=True),
    }
    hosts = {name: ClientHost(bench, name, setup) for name, setup in {**baselines, **filters}.items()}
    for name in filters:
        hosts[name].check(listing)
    return hosts


def _connect(host: ClientHost, destinations: list[bytes], number: int) -> float:
    with host.namespace.entered(), services.inside(host.cgroup):
        loops.handshakes(host.service, batch(destinations, number + 1, _BATCH)[:20], outgoing=True)  # Warms the caches.
        return loops.handshakes(host.service, batch(destinations, number, _BATCH), outgoing=True)


def _transfer(host: ClientHost, destinations: list[Prefix], sending: bool, number: int) -> float:
    ours, theirs = host.connect(destinations[number % len(destinations)])
    return streams.transfer(ours, theirs, MTU) if sending else streams.transfer(theirs, ours, MTU)


def _lead(times: dict[str, Samples]) -> Samples:
    return lowest(times[peer] / times[_OURS] for peer in (_TRIE, _NFT, _CONNTRACK))


def run(bench: Bench) -> Section:
    size = bench.pick(100_000, 2000)
    listing = Listing.scattered(LOCAL_SUBNETS, size, True, bench.lab.folder)
    hosts, destinations = _hosts(bench, listing), listing.allowed(20 * _BATCH)
    packed = [each.packed for each in destinations]

    cases = {name: partial(_connect, host, packed) for name, host in hosts.items()}
    new = bench.interleave("connecting", cases, bench.pick(401, 7))
    tables = [
        Table(
            f"Connect, accept and reset over IPv6 loopback, to {len(packed):,} addresses in {size:,} allowed prefixes",
            ["filter", "connections per second of CPU", "share of unfiltered", "share of the empty programs"],
            [[name, 1e9 / spent, new[_PLAIN] / spent, new[_FLOOR] / spent] for name, spent in new.items()],
        ),
        Table(
            "What outgoing rules add to such a connection",
            ["part", "ns"],
            [
                ["the kernel calls a program on each of the three hooks", new[_ALL_HOOKS] - new[_PLAIN]],
                ["alfwrapper's programs, with one prefix", new[_SHORT] - new[_ALL_HOOKS]],
                [f"the lookup among {size:,} prefixes", new[_OURS] - new[_SHORT]],
                ["in all", new[_OURS] - new[_PLAIN]],
            ],
        ),
    ]
    measure = f"new outgoing connections at {size:,} prefixes"
    targets = [
        Target(f"{measure}: share of unfiltered", new[_PLAIN] / new[_OURS], "at least", 0.97),
        Target(f"{measure}: times the fastest peer's rate", _lead(new), "above", 1),
    ]

    shares = []
    for direction in ("sending", "receiving"):
        cases = {name: partial(_transfer, host, destinations, direction == "sending") for name, host in hosts.items()}
        times = bench.interleave(direction, cases, bench.pick(601, 7))
        shares.append({name: times[_PLAIN] / spent for name, spent in times.items()})
        measure = f"established TCP with outgoing rules, {direction}"
        targets.append(Target(f"{measure}: share of empty programs", times[_FLOOR] / times[_OURS], "at least", 0.99))
        targets.append(Target(f"{measure}: times the fastest peer's throughput", _lead(times), "above", 1))
    tables.append(
        Table(
            f"The share of unfiltered throughput on a connection that the service opened, at MTU {MTU}",
            ["filter", "the service sends", "the service receives"],
            [[name, *(share[name] for share in shares)] for name in hosts],
        )
    )
    return Section("Outgoing rules", tables, targets)
