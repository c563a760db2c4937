"""The XDP block list beside xdp-filter and the firewalls, over a veth."""

from __future__ import annotations

import socket
from functools import partial

from alfwrapper.kernel import bpf, links

from .. import contenders, judging, loops, programs
from ..bench import Bench, require, tool
from ..hosts import LINK, LinkedHost
from ..lists import NEIGHBOUR_ADDRESSES, Listing
from ..results import Section, Table, Target, lowest
from .denied import drop_times

_MODES = {"native": "native", "generic": "skb"}  # With xdp-filter's word for each.
_ADDRESSES, _CHAIN = 10_000, 256  # xdp-filter's map holds no more.
_FLOOR = "dropping everything unread"
_BPFFS = "/sys/fs/bpf"


def _link() -> links.Link:
    return next(link for link in links.every() if link.name == LINK)


def _attached() -> bpf.Program:
    ids = _link().xdp
    return next(program for program in bpf.Program.every() if program.id in ids)


def _ours(bench: Bench, mode: str, listing: Listing, tcp: bool) -> socket.socket:
    bench.lab.ok("xdp", "attach", LINK, "--mode", mode, "--force", "--deny-file", listing.file)
    return contenders.open_socket(tcp)


def _xdp_filter(mode: str, features: str, listing: Listing, tcp: bool) -> socket.socket:
    """Without libxdp's dispatcher, which would only slow it. A bpffs of its own keeps its maps apart."""
    tool("mount", "-t", "bpf", "bpf", _BPFFS)
    try:
        tool("xdp-filter", "load", "-m", _MODES[mode], "-f", features, LINK, env={"LIBXDP_SKIP_DISPATCHER": "1"})
        tool("xdp-filter", "ip", "-m", "src", listing.words[0])
        # Its command takes one address at a time, so the others are copies of that entry.
        tables = [each for each in map(bpf.Map.by_id, _attached().map_ids()) if each.name == "filter_ipv4"]
        require(tables, "xdp-filter is not attached directly")
        entry = tables[0].get(listing.prefixes[0].packed) or b""
        loops.fill(tables[0], [prefix.packed for prefix in listing.prefixes], entry)
    finally:
        tool("umount", _BPFFS)
    return contenders.open_socket(tcp)


def _drop_all(mode: str) -> socket.socket:
    program = programs.constant(programs.XDP_DROP, bpf.XDP)
    links.attach_xdp(_link().ifindex, program.fd, mode)
    return contenders.open_socket(False)


def _verdicts(bench: Bench, hosts: dict[str, LinkedHost], listing: Listing) -> tuple[Table, list[Target]]:
    rivals = {}
    for name, host in hosts.items():
        with host.namespace.entered():
            rivals[name] = _attached()
    times = judging.compare(bench, "verdicts", rivals, judging.half_listed(bench, listing, xdp=True), xdp=True)
    ours = times["alfwrapper"]
    table = Table(
        f"A verdict at {_ADDRESSES:,} single IPv4 addresses, with half of the sources listed",
        ["program", "ns", "times alfwrapper's"],
        [[name, spent, spent / ours] for name, spent in times.items()],
    )
    peers = [name for name in times if name != "alfwrapper"]
    return table, [Target(f"an XDP verdict: times that of {name}", ours / times[name], "at most", 1) for name in peers]


def run(bench: Bench) -> Section:
    long, short = (Listing.scattered(NEIGHBOUR_ADDRESSES, n, False, bench.lab.folder) for n in (_ADDRESSES, _CHAIN))
    setups: dict[str, tuple[LinkedHost, Listing]] = {}

    def add(name: str, contender: contenders.Contender, listing: Listing) -> LinkedHost:
        host = LinkedHost(bench, name, partial(contender, listing, False))
        host.check(listing)
        setups[name] = host, listing
        return host

    for mode in _MODES:
        hosts = {
            "alfwrapper": add(f"alfwrapper, {mode}", partial(_ours, bench, mode), long),
            "xdp-filter": add(f"xdp-filter, {mode}", partial(_xdp_filter, mode, "all"), long),
            "xdp-filter for IPv4 only": add(
                f"xdp-filter for IPv4 only, {mode}", partial(_xdp_filter, mode, "ipv4"), long
            ),
        }
        name = f"{_FLOOR}, {mode}"
        setups[name] = LinkedHost(bench, name, partial(_drop_all, mode)), long
    add("nftables set", partial(contenders.nft_set, early=True), long)
    add("ipset", partial(contenders.ipset, early=True), long)
    chains = {
        "nftables rules": partial(contenders.nft_rules, early=True),
        "iptables": partial(contenders.iptables, early=True),
    }
    for name, contender in chains.items():
        add(name, contender, short)

    verdicts, targets = _verdicts(bench, hosts, long)
    times = drop_times(bench, "dropping", setups)
    chain = lowest(times[name] for name in chains)
    floor = lowest(times[f"{_FLOOR}, {mode}"] for mode in _MODES)
    drops = Table(
        "CPU for a dropped frame. The firewalls drop before routing, and a chain is left at the rule that matches",
        ["filter", "addresses", "ns, with the sending", "ns over the cheapest drop", "times the faster chain's rate"],
        [[name, len(setups[name][1].prefixes), spent, spent - floor, chain / spent] for name, spent in times.items()],
    )
    for mode in _MODES:
        measure = f"XDP in {mode} mode: cost over an empty program, as a share of a {_CHAIN}-rule chain's"
        empty = times[f"{_FLOOR}, {mode}"]
        targets.append(Target(measure, (times[f"alfwrapper, {mode}"] - empty) / (chain - empty), "at most", 0.25))
    return Section("XDP", [verdicts, drops], targets)
