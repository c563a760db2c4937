"""Interface= and MAC=, and address rules over each kind of link."""

import fcntl
import os
import signal
import struct

from lab import PORT, dropped, eventually, served, sh
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6


def tun(lab):
    device = lab.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: SIM115
    fcntl.ioctl(device, 0x400454CA, struct.pack("16sH22x", b"tun0", 0x1001))
    sh("ip addr add 10.9.0.1/8 dev tun0; ip addr add fd09::1/64 dev tun0; ip link set tun0 up")
    return device


def datagram(source, **header):
    network = IPv6(src=source, dst="fd09::1") if ":" in source else IP(src=source, dst="10.9.0.1", **header)
    return bytes(network / UDP(sport=1000, dport=PORT) / b"ping")


def test_address_rules_hold_over_veth(lab):
    other = lab.neighbour()
    lab.serve("--allow", "10.1.0.2 fd01::2")
    with other.entered():
        for udp in (False, True):
            assert served("10.1.0.2", to="10.1.0.1", udp=udp) and served("fd01::2", to="fd01::1", udp=udp)
            assert dropped("10.1.0.3", to="10.1.0.1", udp=udp) and dropped("fd01::3", to="fd01::1", udp=udp)


def test_address_rules_hold_over_tun_and_a_mapped_source_is_dropped(lab):
    device = tun(lab)
    service = lab.serve("--deny", "10.9.0.3 fd09::3")
    for source in ("10.9.0.3", "fd09::3", "::ffff:10.9.0.3", "10.9.0.2", "fd09::2"):
        device.write(datagram(source))
    eventually(lambda: "fd09::2" in service.peers())
    assert service.peers() == {"10.9.0.2", "fd09::2"}


def test_interface_that_appears_later_or_anew_counts(lab):
    service = lab.serve("--interface", "vpn0", "--deny", "10.1.0.3")
    assert "no interface vpn0 yet" in service.said()
    wrong = lab.neighbour("lan0", 2)
    for _ in range(2):
        with lab.neighbour("vpn0").entered():
            eventually(lambda: not dropped("10.1.0.2", to="10.1.0.1"))
            assert dropped("10.1.0.3", to="10.1.0.1")
        with wrong.entered():
            assert dropped("10.2.0.2", to="10.2.0.1")
        assert dropped("127.0.0.1")
        sh("ip link delete vpn0")


def test_interface_that_is_renamed_stops_counting(lab):
    other = lab.neighbour("vpn0")
    lab.serve("--interface", "vpn0")
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1")
    sh("ip link set vpn0 down; ip link set vpn0 name guest0; ip link set guest0 up")

    def refused():
        with other.entered():
            dropped("10.1.0.2", to="10.1.0.1")
        return lab.drops().get("interface")

    eventually(refused)


def test_keeper_has_no_privilege_and_ends_with_the_socket(lab):
    service = lab.serve("--interface", "lo")
    pid = lab.status()["keeper_pid"]
    facts = sh(f"cat /proc/{pid}/status")
    assert "CapPrm:\t0000000000000000" in facts and "Uid:\t65534" in facts
    assert f"PPid:\t{service.process.pid}\n" not in facts and str(pid) not in sh("ss -Hlntup")
    assert os.stat(f"/proc/{pid}/fd").st_uid == 0  # Not dumpable, so closed to others of its user.
    service.stop()
    eventually(lambda: not sh(f"cat /proc/{pid}/cmdline 2>/dev/null || true"))


def test_dead_keeper_opens_nothing_and_reload_replaces_it(lab):
    lab.serve("--interface", "lo,vpn0")
    os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
    eventually(lambda: lab.status()["problems"])
    other = lab.neighbour("vpn0")
    with other.entered():
        assert dropped("10.1.0.2", to="10.1.0.1")
    assert served("127.0.0.1")
    lab.ok("reload", "web")
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1")


def test_mac_must_match_and_cannot_be_spelled_in_a_tun_packet(lab):
    known, stranger, device = lab.neighbour(), lab.neighbour("veth1", 2), tun(lab)
    # Bytes 6 to 11 of this IP header are where an Ethernet header has its source.
    forged = datagram("8.0.0.1", ttl=7)
    service = lab.serve("--mac", "02:00:00:00:01:02", "--mac", forged[6:12].hex(":"))
    device.write(forged)
    with stranger.entered():
        assert dropped("10.2.0.2", to="10.2.0.1")
    with known.entered():
        assert served("10.1.0.2", to="10.1.0.1") and served("fd01::2", to="fd01::1", udp=True)
    assert service.peers() == {"10.1.0.2", "fd01::2"} and lab.drops() == {"mac": 2}
