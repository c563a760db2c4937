"""The machine's filter, beside ufw's method. A leaf cgroup stands for the root one, and clients come over a veth."""

from __future__ import annotations

import os
import socket
from functools import partial
from typing import Callable

from alfwrapper.bpf import layouts
from alfwrapper.bpf.opened import key_of
from alfwrapper.control.apply import Caution
from alfwrapper.control.new_rules import set_rules
from alfwrapper.enforce.targets import machine
from alfwrapper.enforce.targets.base import Job
from alfwrapper.kernel import bpf
from alfwrapper.systemd.origin import MACHINE, PORTS, Origin

from .. import contenders, loops, services, streams
from ..bench import PORT, Bench, lab, require, tool
from ..hosts import LINK, LinkedHost, datagram
from ..lists import NEIGHBOUR_ADDRESSES, Listing, batch
from ..results import Section, Table, Target, lowest
from ..services import MTU

_SERVER6, _CLIENT6 = "fd01::1", "fd01::2"
_PLAIN, _FLOOR = "unfiltered", "an empty ingress program on the cgroup"
_BY_NUMBER, _BY_PROGRAM = "alfwrapper, the port opened by number", "alfwrapper, with a protected service"
_CROWDED, _NFT = "the same among 1,000 protected services", "nftables with conntrack and a default drop"
_CONNECTIONS, _DATAGRAMS = 200, 2048
Setup = Callable[[str, str], object]  # Takes the machine's cgroup, and the service's.


def _alfwrapper(root: str, service: str, count: int) -> None:
    """`count` services are protected. Of all but the first there is only what the machine's filter sees of one."""
    origin = Origin([(MACHINE, ""), *([] if count else [(PORTS, f"{PORT}:tcp"), ("Allow", "any")])])
    if count:
        services.alfwrapper([(PORTS, f"{PORT}:tcp"), ("Allow", "any")], service)
    set_rules(Job(origin.read(), origin), [site := machine.Machine(root)], Caution.FORCED)
    os.rename(machine.PIN, f"{machine.PIN}-{os.path.basename(root)}")  # The next host would replace it.
    assert site.loaded
    opening = bytes(layouts.Opening(site.loaded.id, layouts.ALL_PORTS, False))
    for number in range(count - 1):
        os.mkdir(other := f"{root}/other-{number}")
        site.loaded["openings"].put(key_of(os.stat(other).st_ino), opening)


def _nftables(root: str, service: str) -> None:
    rules = ["iif lo accept", "ct state established,related accept", "meta l4proto ipv6-icmp accept"]
    chain = ["type filter hook input priority filter; policy drop;", *rules, f"tcp dport {PORT} accept"]
    tool("nft", "-f", "-", stdin="\n".join(["table inet bench {", "chain input {", *chain, "}", "}\n"]))


class _Machine(LinkedHost):
    """Its service has the TCP port. Another program has the UDP port of that number, which is closed."""

    def __init__(self, bench: Bench, name: str, setup: Setup) -> None:
        def serve() -> socket.socket:
            root = bench.lab.cgroup()
            for each in (service := f"{root}/system.slice/service", stray := f"{root}/system.slice/stray"):
                os.makedirs(each)
            setup(str(root), service)
            with services.inside(stray):
                self._closed = bench.enter_context(contenders.open_socket(False))
            with services.inside(service):
                return contenders.open_socket(True)

        super().__init__(bench, name, serve)
        self.address = _SERVER6
        for namespace, link in ((self.namespace, LINK), (self.clients, "eth0")):
            with namespace.entered():
                lab.sh(f"ip link set {link} mtu {MTU}; ethtool -K {link} tso off gso off")

    def receive(self, number: int) -> float:
        return streams.transfer(*self.connect(_CLIENT6), MTU)

    def accept(self, number: int) -> float:
        peers = [socket.inet_pton(socket.AF_INET6, _CLIENT6)] * _CONNECTIONS
        with self.clients.entered():
            loops.handshakes(self.service, peers[:20], own=_SERVER6)  # Warms the caches.
            return loops.handshakes(self.service, peers, own=_SERVER6)

    def flood(self, frames: list[bytes], number: int) -> float:
        spent = loops.inject(self.wire, batch(frames, number, _DATAGRAMS))
        require(not self.has_heard(), f"{self.name} passes a denied datagram")
        return spent

    def has_heard(self) -> bool:
        try:
            return bool(self._closed.recv(100, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False


def run(bench: Bench) -> Section:
    lab.sh("mount -t bpf bpf /sys/fs/bpf")
    bench.callback(lab.sh, "umount /sys/fs/bpf")
    setups: dict[str, Setup] = {
        _PLAIN: lambda root, service: None,
        "unfiltered, as a control": lambda root, service: None,
        _FLOOR: lambda root, service: services.empty_programs([bpf.INGRESS], root),
        _BY_NUMBER: partial(_alfwrapper, count=0),
        _BY_PROGRAM: partial(_alfwrapper, count=1),
        _CROWDED: partial(_alfwrapper, count=1000),
        _NFT: _nftables,
    }
    hosts = {name: _Machine(bench, name, setup) for name, setup in setups.items()}
    sources = Listing.scattered(NEIGHBOUR_ADDRESSES, 5000, False, bench.lab.folder).denied(
        bench.pick(24, 2) * _DATAGRAMS
    )
    frames, ours = list(map(datagram, sources)), (_BY_NUMBER, _BY_PROGRAM, _CROWDED)
    loops.inject(hosts[_PLAIN].wire, frames[:1])
    require(hosts[_PLAIN].has_heard(), "the flood does not reach an unfiltered socket")

    stream = bench.interleave("established TCP", {name: hosts[name].receive for name in hosts}, bench.pick(801, 9))
    new = bench.interleave("connecting", {name: hosts[name].accept for name in hosts}, bench.pick(301, 9))
    floods = {name: partial(hosts[name].flood, frames) for name in (*ours, _NFT)}
    denied = bench.interleave("a denied flood", floods, bench.pick(151, 7))
    table = Table(
        f"A closed machine serves one port over a veth, at MTU {MTU}, and drops datagrams to another",
        ["filter", "established TCP, share of unfiltered", "new connections, the same", "ns for a denied datagram"],
        [[name, stream[_PLAIN] / stream[name], new[_PLAIN] / new[name], denied.get(name, "")] for name in hosts],
    )
    measures = {"established TCP": stream, "new connections": new, "a denied flood": denied}
    targets = []
    for measure, times in measures.items():
        lead, share = lowest(times[_NFT] / times[name] for name in ours), times[_BY_PROGRAM] / times[_CROWDED]
        targets.append(Target(f"{measure} on a closed machine: times as fast as nftables", lead, "above", 1))
        targets.append(Target(f"{measure} among 1,000 services: share of the speed with one", share, "at least", 0.99))
    for measure in ("established TCP", "new connections"):
        share = measures[measure][_FLOOR] / measures[measure][_BY_NUMBER]
        targets.append(Target(f"{measure} on a closed machine: share of an empty program", share, "at least", 0.99))
    return Section("A closed machine", [table], targets)
