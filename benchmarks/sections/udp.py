"""UDP on a whole service: single verdicts, a real echo server, and the kernel memory of the filter on a cgroup."""

from __future__ import annotations

import socket
from functools import partial

from alfwrapper.addresses.prefixes import Prefix
from alfwrapper.bpf import cgroup_hooks, layouts
from alfwrapper.bpf.loader import Loader
from alfwrapper.enforce import running
from alfwrapper.kernel import bpf, cgroups

from .. import contenders, judging, loops, programs, services
from ..bench import PORT, Bench, Case
from ..lists import LOCAL_SUBNETS, NEIGHBOUR_ADDRESSES, Listing, batch
from ..results import Samples, Section, Table, Target, lowest
from ..services import ServerHost

_REGULARS, _ECHOES = 512, 2000
_OUTGOING = [("ConnectAllow", "192.0.2.53 port 53")]
_ROOT, _ASKING, _BROKER = "loaded by root", "on a port that also sends requests", "loaded as the broker does"
_BROKER_ASKING = f"{_BROKER}, {_ASKING}"
_LIKE = {_ROOT: _ROOT, _ASKING: _ROOT, _BROKER: _BROKER, _BROKER_ASKING: _BROKER}  # The socket filter for each.
_PLAIN, _OURS, _BOTH_WAYS = "unfiltered", "alfwrapper", "alfwrapper with outgoing rules"
_TRIE, _NFT = "LPM trie on the cgroup, in both directions", "nftables with conntrack"


def _mark_as_asking(peers: bpf.Map) -> None:
    """Marks the probes' port as the send hook does when the service makes a request from it."""
    mark = bytes(layouts.Asking(ever=True))
    with peers.memory() as memory:
        memory.seek(layouts.Peers.asking.offset + judging.PORT * len(mark))
        memory.write(mark)


def _verdict_times(bench: Bench, listing: Listing) -> dict[str, dict[tuple[str, str], Samples]]:
    """For each kind of packet, by filter and place."""
    size = bench.pick(12, 1) * judging.BATCH
    allowed = listing.allowed(size)
    traffic: dict[str, tuple[list[Prefix], list[Prefix]]] = {
        "denied sources": ([], listing.denied(size)),
        f"{_REGULARS} regular clients": (allowed[:_REGULARS] * (size // _REGULARS), []),
        "a new client each time": (allowed, []),
    }
    filters = {(name, "cgroup"): programs.copies(listing.flags, "ingress", _LIKE[name] == _BROKER) for name in _LIKE}
    filters |= {(name, "socket"): programs.copies(listing.flags, "udp", name == _BROKER) for name in (_ROOT, _BROKER)}
    for name in (_ASKING, _BROKER_ASKING):
        _mark_as_asking(filters[name, "cgroup"][0]["peers"])
    times = {}
    for packets, sources in traffic.items():
        given = {"socket": judging.probes(*sources), "cgroup": judging.probes(*sources, bpf.CGROUP_SKB)}
        cases: dict[tuple[str, str], Case] = {
            (name, place): partial(judging.rotating, f"the {place} filter, {name}", copies, given[place])
            for (name, place), (_, copies) in filters.items()
        }
        times[packets] = judging.net_times(bench, packets, cases, given["socket"])
    return times


def _verdicts(bench: Bench, listing: Listing, entries: str) -> tuple[Table, list[Target]]:
    rows, targets = [], []
    for packets, times in _verdict_times(bench, listing).items():
        for name, like in _LIKE.items():
            on_socket, on_cgroup = times[like, "socket"], times[name, "cgroup"]
            rows.append([packets, name, on_socket, on_cgroup, on_cgroup / on_socket])
            measure = f"a UDP verdict on a cgroup at {entries}, {packets}, {name}: times the socket filter's"
            targets.append(Target(measure, on_cgroup / on_socket, "at most", 1.5))
    head = ["datagrams from", "filter", "on a socket, ns", "on a cgroup, ns", "ratio"]
    return Table(f"A whole UDP verdict at {entries}", head, rows), targets


def _parts(bench: Bench, listing: Listing, entries: str) -> Table:
    """The parts are differences between real filters. A guard remembers nothing, and an exempt port has no rules."""
    loaders = {_ROOT: (False, True), "the broker's code, loaded by root": (True, False), _BROKER: (True, True)}
    allowed = listing.allowed(bench.pick(12, 1) * judging.BATCH)
    on_socket, on_cgroup = judging.probes(allowed, []), judging.probes(allowed, [], bpf.CGROUP_SKB)
    cases: dict[tuple[str, str], Case] = {}
    for name, how in loaders.items():
        load = partial(programs.copies, listing.flags, "ingress", *how)
        filters = {"exempt": load(guard=True), "guard": load(guard=True), "whole": load(), "asking": load()}
        filters["socket"] = programs.copies(listing.flags, "udp", *how)
        every_port = layouts.Exempt(word=(2**64 - 1,) * len(layouts.Exempt().word))
        filters["exempt"][0]["exempt"].put(layouts.FIRST, bytes(every_port))
        _mark_as_asking(filters["asking"][0]["peers"])
        for stage, (_, copies) in filters.items():
            given = on_socket if stage == "socket" else on_cgroup
            cases[name, stage] = partial(judging.rotating, f"the {stage} filter, {name}", copies, given)
    times = judging.net_times(bench, "parts of a verdict", cases, on_socket)

    def row(part: str, stage: str, less: str = "") -> list[object]:
        return [part, *(times[name, stage] - times[name, less] if less else times[name, stage] for name in loaders)]

    rows = [
        row("finding the protocol, the source and the ports", "exempt"),
        row("the rules and the counter", "guard", "exempt"),
        row("telling a client from a reply, and remembering it", "whole", "guard"),
        row("the whole verdict on a cgroup", "whole"),
        row(f"added {_ASKING}", "asking", "whole"),
        row("the whole verdict on a socket", "socket"),
    ]
    return Table(f"Where a UDP verdict's time goes, for new clients at {entries}, in ns", ["part", *loaders], rows)


def _echo_server(bench: Bench) -> tuple[Table, list[Target]]:
    listing = Listing.scattered(LOCAL_SUBNETS, 1000, True, bench.lab.folder)
    sources = [each.packed for each in listing.allowed(bench.pick(100_000, 2 * _ECHOES))]
    host = partial(ServerHost, bench, listen=partial(contenders.open_socket, False))
    baselines = [host(name, services.unfiltered) for name in (_PLAIN, "unfiltered, as a control")]
    filters = [
        host(_OURS, partial(services.alfwrapper, listing.flags)),
        host(_BOTH_WAYS, partial(services.alfwrapper, listing.flags + _OUTGOING)),
        host(f"{_OURS}, {_BROKER}", partial(services.alfwrapper_hardened, listing.flags)),
        host(_TRIE, partial(services.trie, listing)),
        host(_NFT, services.unfiltered, listen=partial(contenders.nft_conntrack, listing, False)),
    ]
    for each in filters:
        each.check(listing)

    def echo(server: ServerHost, client: socket.socket, number: int) -> float:
        return loops.echoes(server.service, client, batch(sources, number, _ECHOES))

    cases = {each.name: partial(echo, each, each.datagram_client()) for each in baselines + filters}
    times = bench.interleave("echoes", cases, bench.pick(3 * len(sources) // _ECHOES + 1, 7))
    table = Table(
        f"An echo server answers {len(sources):,} sources in turn, over IPv6 loopback, with 1,000 allowed subnets",
        ["filter", "echoes per second of CPU", "share of unfiltered", "added ns"],
        [[name, 1e9 / spent, times[_PLAIN] / spent, spent - times[_PLAIN]] for name, spent in times.items()],
    )
    leads = {name: lowest(times[peer] / times[name] for peer in (_TRIE, _NFT)) for name in (_OURS, _BOTH_WAYS)}
    return table, [Target(f"echoes, {name}: times the faster peer's rate", leads[name], "above", 1) for name in leads]


def _added_megabytes(bench: Bench, *words: object) -> Samples:
    """The programs on the cgroup, and the maps that no socket filter with these rules would have."""
    service = bench.lab.start("run", "--name", "web", "--allow", "127.0.0.1", *words, "--")
    loaded = running.find("web").loaded
    shared = {"label", "table", "sockets", *Loader(0).shapes(loaded.label.kinds, ["tcp"])} - {"held", "wanted"}
    on_cgroup = cgroup_hooks.programs_on(cgroups.open_folder(loaded.attachments[0].path), loaded)
    added = [*(each for role, each in loaded.maps.items() if role not in shared), *loaded.records, *on_cgroup.values()]
    service.stop()
    return Samples([sum(map(programs.kernel_memory, added)) / 1e6])


def _memory(bench: Bench) -> tuple[Table, list[Target]]:
    ways: dict[str, tuple[object, ...]] = {
        "`run --listen`, TCP and UDP": ("--listen", PORT, "--listen", f"udp:{PORT}"),
        "`run --listen` with a signed knock": ("--listen", PORT, "--knock-key", bench.lab.key()),
        "`run --listen` with outgoing rules": ("--listen", PORT, "--connect-allow", "localhost"),
    }
    added = {}
    for name, words in ways.items():
        with bench.lab.namespace().entered():
            added[name] = _added_megabytes(bench, *words)
    table = Table("Idle kernel memory that the filter on the cgroup adds", ["start", "MB"], [*map(list, added.items())])
    return table, [Target(f"{name}: MB that the cgroup adds", added[name], "at most", 0.3) for name in list(added)[:2]]


def run(bench: Bench) -> Section:
    size, folder = bench.pick(100_000, 5000), bench.lab.folder
    short = Listing.scattered(LOCAL_SUBNETS, 23, True, folder), "23 IPv6 subnets"
    parts = [
        _verdicts(bench, *short),
        _verdicts(bench, Listing.scattered(NEIGHBOUR_ADDRESSES, size, True, folder), f"{size:,} IPv4 addresses"),
        (_parts(bench, *short), []),
        _echo_server(bench),
        _memory(bench),
    ]
    return Section(
        "UDP on a whole service", [table for table, _ in parts], [each for _, some in parts for each in some]
    )
