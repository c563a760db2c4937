"""The paper's experiment, with the peers beside it: one IPv6 TCP connection on loopback."""

from __future__ import annotations

import random
import socket
from functools import partial
from typing import NamedTuple

from alfwrapper.addresses.prefixes import Prefix

from .. import contenders, programs, streams
from ..bench import Bench, require, tool
from ..hosts import Host
from ..lists import LOCAL_SUBNETS, Listing, host_in
from ..results import Panel, Plot, Samples, Section, Table, Target, grid, lowest

MTUS = (1280, 1500, 9000, 65536)
_OURS, _LINEAR = "alfwrapper", "linear filter"
_SIZES = (1, 23, 256, 10_000, 100_000, 1_000_000)
_RULES = (1, 23, 256)
# Each one's sizes, and whether it tries entries in turn. Those that do get their client in the last one.
_SUBNETS: dict[str, tuple[contenders.Contender, tuple[int, ...], bool]] = {
    _OURS: (contenders.alfwrapper, _SIZES, False),
    _LINEAR: (contenders.linear, (1, 8, 23), True),
    "LPM trie": (contenders.trie, _SIZES, False),
    "nftables rules": (contenders.nft_rules, _RULES, True),
    "nftables set": (contenders.nft_set, _SIZES[:-1], False),
    "nftables conntrack": (contenders.nft_conntrack, _SIZES[:-1], False),
    "iptables": (contenders.iptables, _RULES, True),
    "ipset": (contenders.ipset, _SIZES, False),
    "tc u32": (contenders.tc_u32, _RULES, True),
}
_INTERFACES = {_OURS: (1, 23, 106, 4096), _LINEAR: (1, 23, 106)}

Curves = dict[str, dict[int, Samples]]


class Point(NamedTuple):
    against: str
    name: str
    size: int


_PLAIN, _CONTROL = Point("", "unfiltered", 0), Point("", "control", 0)
_FLOOR = Point("", "a filter that passes everything unread", 0)
Setups = dict[Point, tuple[Host, list[Prefix]]]


def _subnet_hosts(bench: Bench) -> Setups:
    made: Setups = {}
    for size in sorted({size for _, sizes, _ in _SUBNETS.values() for size in sizes if size <= bench.pick(size, 256)}):
        listing = Listing.scattered(LOCAL_SUBNETS, size, True, bench.lab.folder)
        for name, (contender, sizes, in_turn) in _SUBNETS.items():
            if size in sizes:
                host = Host(bench, f"{name} with {size:,} subnets", partial(contender, listing, True))
                host.check(listing)
                made[Point("subnets", name, size)] = host, listing.prefixes[-1:] if in_turn else listing.prefixes
    return made


def _by_interface(name: str, size: int, with_loopback: bool) -> socket.socket:
    """Loopback comes last. The other interfaces need not exist."""
    others = range(2, size + 1 if with_loopback else size + 2)
    if name == _LINEAR:
        return contenders.open_socket(True, programs.linear_interfaces([*others, *([1] if with_loopback else [])]))
    names = [*(f"eth{n}" for n in others), *(["lo"] if with_loopback else [])]
    return contenders.wrapped([("Interface", " ".join(names))], True)


def _interface_hosts(bench: Bench) -> Setups:
    made: Setups = {}
    source = host_in(LOCAL_SUBNETS.within, random.Random(0))
    for name, sizes in _INTERFACES.items():
        closed = Host(bench, name, partial(_by_interface, name, 23, False))
        require(not closed.reaches(source, 0.05), f"{name} passes an interface that is not listed")
        for size in sizes:
            host = Host(bench, f"{name} with {size:,} interfaces", partial(_by_interface, name, size, True))
            require(host.reaches(source), f"{host.name} drops a listed interface")
            made[Point("interfaces", name, size)] = host, [LOCAL_SUBNETS.within]
    return made


def _transfer(host: Host, subnets: list[Prefix], mtu: int, number: int) -> float:
    chance = random.Random(number)
    return streams.transfer(*host.connect(host_in(chance.choice(subnets), chance)), mtu)


def _measure(bench: Bench, setups: Setups, mtu: int, rounds: int) -> dict[Point, Samples]:
    for host, _ in setups.values():
        with host.namespace.entered():
            tool("ip", "link", "set", "lo", "mtu", mtu)
    cases = {point: partial(_transfer, *setup, mtu) for point, setup in setups.items()}
    return bench.interleave(f"MTU {mtu}", cases, rounds)


def _shares(times: dict[Point, Samples], against: str) -> Curves:
    curves: Curves = {}
    for point, spent in times.items():
        if point.against == against:
            curves.setdefault(point.name, {})[point.size] = times[_PLAIN] / spent
    return curves


def _papers(curves: Curves) -> Curves:
    return {name: curves[name] for name in (_OURS, _LINEAR)}


def _close_up(bench: Bench, setups: Setups) -> tuple[Table, Samples]:
    """Telling 0.98 from 0.99 takes more rounds, and shorter ones, than the whole field allows."""
    few = {point: setups[point] for point in setups if point[:2] == ("subnets", _OURS) or not point.against}
    times = _measure(bench, few, MTUS[0], bench.pick(801, 15))
    shares = _shares(times, "subnets")[_OURS]
    rows = [*shares.items(), ("none, as a control", times[_PLAIN] / times[_CONTROL])]
    rows.append((_FLOOR.name, times[_PLAIN] / times[_FLOOR]))
    worst = lowest(times[_FLOOR] / spent for point, spent in times.items() if point.against)
    caption = f"A closer look at {_OURS}, in {len(times[_PLAIN].values)} rounds"
    return Table(caption, ["subnets", "share of unfiltered"], rows), worst


def run(bench: Bench) -> Section:
    setups: Setups = {
        point: (Host(bench, point.name, partial(contenders.open_socket, True)), [LOCAL_SUBNETS.within])
        for point in (_PLAIN, _CONTROL)
    }
    floor = Host(bench, _FLOOR.name, partial(contenders.open_socket, True, programs.constant(-1)))
    setups[_FLOOR] = floor, [LOCAL_SUBNETS.within]
    setups.update({**_subnet_hosts(bench), **_interface_hosts(bench)})
    times = {MTUS[0]: _measure(bench, setups, MTUS[0], bench.pick(151, 7))}
    close_up, worst = _close_up(bench, setups)
    setups = {point: setup for point, setup in setups.items() if point.name in (_OURS, _LINEAR) or not point.against}
    times.update({mtu: _measure(bench, setups, mtu, bench.pick(75, 5)) for mtu in MTUS[1:]})

    share, peers = "share of unfiltered throughput", _shares(times[MTUS[0]], "subnets")
    tables = [grid(f"The {share} at MTU {MTUS[0]}, by number of subnets", "filter", peers), close_up]
    plots = [Plot("headline", "allowed subnets", share, [Panel(f"Established TCP over IPv6, MTU {MTUS[0]}", peers)])]
    for against in ("subnets", "interfaces"):
        panels = [Panel(f"MTU {mtu}", _papers(_shares(times[mtu], against))) for mtu in MTUS]
        rows = {f"{name}, {panel.title}": curve for panel in panels for name, curve in panel.curves.items()}
        tables.append(grid(f"The paper's experiment: the {share}, by number of {against}", "filter", rows))
        plots.append(Plot(against, against, "share of unfiltered", panels))
    tables.append(
        Table(
            "The unfiltered socket, and a second one as a control, whose distance from 1 is the method's error",
            ["MTU", "Gbit per second of CPU", "control's share"],
            [[str(mtu), 8 / each[_PLAIN], each[_PLAIN] / each[_CONTROL]] for mtu, each in times.items()],
        )
    )
    ours = peers[_OURS]
    leads = [ours[size] / peer for name in peers if name != _OURS for size, peer in peers[name].items() if size in ours]
    targets = [
        Target("established TCP at MTU 1280, worst list size: share of an empty filter", worst, "at least", 0.99),
        Target("the same, over the closest peer at any size", lowest(leads), "above", 1),
    ]
    return Section("Established TCP", tables, targets, plots)
