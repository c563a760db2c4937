"""Real frames over a veth."""

import itertools
import os
import socket
import threading

import pytest
from lab import dropped, eventually, served, sh
from scapy.layers.inet import IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import (
    ICMPv6EchoRequest,
    ICMPv6ND_NS,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
)
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether

from alfwrapper.kernel import bpf, links

SENDER = "02:00:00:00:00:99"
ETHER = Ether(src=SENDER, dst="02:00:00:00:00:98")
RULES = ("--deny", "10.1.0.0/28 fd01::/124", "--allow", "10.1.0.2 fd01::2", "--deny-port", "23,6000-6010:udp")


class Wire:
    def __init__(self, lab):
        self.other = lab.neighbour()
        with self.other.entered():
            self._sender = lab.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
            self._sender.bind(("eth0", 0))
        self._receiver = lab.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        self._receiver.bind(("veth0", 3))
        self._receiver.settimeout(10)

    def passes(self, frame):
        """A marker follows each frame, so that a drop needs no waiting."""
        marker = bytes(ETHER)[:12] + b"\x08\x06" + bytes(28) + b"marker"
        self._sender.send(bytes(frame))
        self._sender.send(marker)
        arrived = False
        while (data := self._receiver.recv(2000)) != marker:
            arrived |= data[6:12] == marker[6:12]
        return arrived


@pytest.fixture
def wire(lab):
    cpus = os.sched_getaffinity(0)
    lab.callback(os.sched_setaffinity, 0, cpus)
    os.sched_setaffinity(0, {min(cpus)})  # One CPU keeps frames in order.
    return Wire(lab)


@pytest.fixture(params=["native", "generic"])
def mode(request):
    return request.param


def ip(source, **fields):
    return IPv6(src=source, dst="fd01::1", **fields) if ":" in source else IP(src=source, dst="10.1.0.1", **fields)


def test_frames_are_dropped_and_passed_as_explain_says(lab, wire, mode):
    assert f"{mode} mode" in lab.ok("xdp", "attach", "veth0", "--mode", mode, *RULES)
    verdicts = set()
    for source in ("10.1.0.2", "10.1.0.15", "10.1.0.16", "fd01::2", "fd01::f", "fd01::10"):
        for port, transport in ((23, TCP), (6010, UDP), (6010, TCP), (6011, UDP)):
            asked = ("explain", source, "--port", f"{port}:{transport.__name__}")
            status = lab.run(*asked, "--name", "veth0").returncode
            verdicts.add(status)
            headers = [ip(source), ip(source, options=[IPOption_NOP()] * 12) if "." in source else ip(source)]
            if ":" in source:
                headers[1] /= IPv6ExtHdrHopByHop() / IPv6ExtHdrRouting() / IPv6ExtHdrDestOpt() / IPv6ExtHdrFragment(m=1)
            for link, network in itertools.product((ETHER, ETHER / Dot1Q(), ETHER / Dot1AD() / Dot1Q()), headers):
                assert wire.passes(link / network / transport(dport=port)) == (status == 0), asked
        assert lab.run(*asked, "--xdp", *RULES).returncode == status
    assert verdicts == {0, 1}


def test_fragments_arp_discovery_and_unreadable_frames(lab, wire, mode):
    lab.ok("xdp", "attach", "veth0", "--mode", mode, *RULES)
    like_port_23 = b"\0\x17" * 40
    for source, expected in (("10.1.0.3", [False] * 3), ("10.1.0.99", [False, True, True])):
        parts = fragment(ip(source) / UDP(dport=23) / like_port_23, 32)
        assert [wire.passes(ETHER / part) for part in parts] == expected
    for source, expected in (("fd01::3", False), ("fd01::99", True)):
        assert wire.passes(ETHER / ip(source) / IPv6ExtHdrFragment(offset=4, nh=17) / like_port_23) == expected
    assert wire.passes(ETHER / ARP(psrc="10.1.0.3", hwsrc=SENDER, pdst="10.1.0.1"))
    assert wire.passes(ETHER / ip("fd01::3", hlim=255) / ICMPv6ND_NS())
    for payload in (ICMPv6EchoRequest(), IPv6ExtHdrFragment(m=1) / ICMPv6ND_NS()):
        assert not wire.passes(ETHER / ip("fd01::3", hlim=255) / payload)
    assert not wire.passes(ETHER / ip("fd01::3", nh=0))
    assert lab.status("veth0")["unparsed"] == 0
    for frame in (bytes(ETHER / ip("10.1.0.3"))[:24], ETHER / ip("fd01::99", nh=0), ETHER / ip("10.1.0.99", proto=6)):
        assert wire.passes(frame)
    assert lab.status("veth0")["unparsed"] == 3


def test_reloads_under_traffic_leak_nothing_and_lose_nothing(lab, wire, mode):
    lab.ok("xdp", "attach", "veth0", "--mode", mode, "--deny-file", lab.write("list", "10.1.0.3"))
    denied, allowed = (bytes(ETHER / ip(source) / UDP()) for source in ("10.1.0.3", "10.1.0.2"))
    finished, results = threading.Event(), []

    def traffic():
        while not finished.wait(0.002) and len(results) < 500_000:
            results.append((wire.passes(denied), wire.passes(allowed)))

    thread = threading.Thread(target=traffic)
    thread.start()
    try:
        for number in range(30):
            lab.write("list", "".join(f"10.2.{n >> 7}.{n << 1 & 255}\n" for n in range(number % 3 * 900)) + "10.1.0.3")
            lab.ok("reload", "veth0", "--force")
    finally:
        finished.set()
        thread.join()
    assert set(results) == {(False, True)} and lab.drops("veth0") == {"denied": len(results)}


def test_live_prefixes_and_ports_watch_and_detach(lab, wire):
    assert "native mode" in lab.ok("xdp", "attach", "veth0", "--name", "edge", "--deny-port", "23")
    telnet, web = (ETHER / ip("10.1.0.3") / TCP(dport=port) for port in (23, 80))
    watch = lab.spawn("watch", "edge")
    watch.stderr.readline()
    assert not wire.passes(telnet) and watch.stdout.readline().split()[1:5] == ["10.1.0.3", "veth0", "drop", "port"]
    lab.ok("allow", "edge", "--port", "23")
    lab.ok("deny", "edge", "--port", "79-81:tcp")
    assert wire.passes(telnet) and not wire.passes(web)
    assert [entry["ports"] for entry in lab.status("edge")["live"]] == ["23:tcp", "23:udp", "79-81:tcp"]
    lab.ok("forget", "edge", "--port", "1-100")
    lab.ok("deny", "edge", "10.1.0.3", "--for", "2s")
    assert not wire.passes(web)
    eventually(lambda: wire.passes(web))
    lab.ok("xdp", "detach", "veth0")
    assert wire.passes(telnet) and "no filters" in lab.ok("status")


def test_real_connections_and_dry_run(lab, wire):
    lab.serve("--allow", "any")
    lab.ok("xdp", "attach", "veth0", "--rules", lab.write("rules", "Deny=10.1.0.3\nDryRun=yes"))
    with wire.other.entered():
        assert served("10.1.0.3", to="10.1.0.1", udp=True)
    assert lab.drops("veth0") == {"denied": 1}
    lab.write("rules", "Deny=10.1.0.3")
    lab.ok("reload", "veth0")
    with wire.other.entered():
        assert dropped("10.1.0.3", to="10.1.0.1") and served("10.1.0.2", to="10.1.0.1")


def test_generic_mode_is_the_fallback(lab):
    sh("ip link add veth0 mtu 65000 type veth peer veth1 mtu 65000")  # Too large for the driver's XDP.
    assert "refuses XDP in native" in lab.fails("xdp", "attach", "veth0", "--mode", "native", *RULES)
    assert "generic mode" in lab.ok("xdp", "attach", "veth0", *RULES)


def test_another_owners_program_stays(lab, wire, mode):
    foreign = bpf.Program.load("foreign", bpf.XDP, bytes.fromhex("b7000000020000009500000000000000"))
    links.attach_xdp(socket.if_nametoindex("veth0"), foreign.fd, mode)
    assert "another owner" in lab.fails("xdp", "attach", "veth0", *RULES)
    assert "another owner" in lab.fails("xdp", "detach", "veth0")
    assert f"id {foreign.id} " in sh("ip link show veth0")


def test_unfit_links_and_rules_are_refused(lab, wire):
    sh("ip tuntap add tun0 mode tun")
    assert "Ethernet" in lab.fails("xdp", "attach", "tun0", *RULES)
    assert "no such interface" in lab.fails("xdp", "attach", "nosuch0", *RULES)
    assert "needs root" in lab.fails("xdp", "attach", "veth0", *RULES, user=1234)
    for rule in ("--rate=1/s", "--interface=lo", "--knock=7000,9000", "--filter=subnets.c"):
        assert "plain block list" in lab.fails("xdp", "attach", "veth0", *RULES, rule)
    assert "xdp" not in sh("ip link show")


def test_own_ssh_connection_is_not_cut_unless_forced(lab, wire):
    login = {"env": {"SSH_CONNECTION": "10.1.0.3 50000 10.1.0.1 22"}}
    for rule in ("--deny=10.1.0.0/24", "--deny-port=22"):
        assert "lock out" in lab.fails("xdp", "attach", "veth0", rule, **login)
    lab.neighbour("veth1", 2)
    lab.ok("xdp", "attach", "veth1", "--deny-port=22", **login)
    lab.ok("xdp", "attach", "veth0", "--rules", lab.write("rules", "DenyPort=23"), **login)
    lab.write("rules", "DenyPort=22")
    assert "lock out" in lab.fails("reload", "veth0", **login)
    assert "lock out" in lab.fails("deny", "veth0", "10.1.0.3", **login)
    ssh = ETHER / ip("10.1.0.3") / TCP(dport=22)
    assert wire.passes(ssh)
    lab.ok("reload", "veth0", "--force", **login)
    assert not wire.passes(ssh)


def test_ipv6_frame_cannot_choose_the_ipv4_rules(lab, wire):
    lab.ok("xdp", "attach", "veth0", "--deny", "::/0", "--allow", "0.0.0.0/0")
    assert not wire.passes(ETHER / ip("::ffff:10.1.0.16") / UDP(dport=80))
    assert wire.passes(ETHER / ip("10.1.0.16") / UDP(dport=80))
    assert lab.drops("veth0")["malformed"] == 1
