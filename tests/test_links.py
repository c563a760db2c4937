"""Interface= and MAC=, and address rules over each kind of link."""

import fcntl
import os
import signal
import struct

import pytest
from lab import PORT, dropped, eventually, served, sh
from own_ports import Program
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


LONG_NAME = "enx-longer-than-fifteen-bytes"


@pytest.mark.parametrize("rules", [("--interface",), ("--deny", "any", "--trust-interface")], ids=["only", "trusted"])
def test_alternative_name_counts_while_the_interface_has_it(lab, rules):
    other, wrong = lab.neighbour(), lab.neighbour("veth1", 2)
    sh(f"ip link property add dev veth0 altname first altname {LONG_NAME}")
    service = lab.serve(*rules, f"{LONG_NAME},vpn0")
    assert LONG_NAME not in service.said()
    verdicts = [lab.run("explain", "10.1.0.2", "--name", "web", "--via", via) for via in ("veth0", "first", "veth1")]
    assert [each.returncode for each in verdicts] == [0, 0, 1]
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1")
    with wrong.entered():
        assert dropped("10.2.0.2", to="10.2.0.1")
    sh(f"ip link property del dev veth0 altname {LONG_NAME}; ip link property add dev veth1 altname vpn0")
    with wrong.entered():
        eventually(lambda: not dropped("10.2.0.2", to="10.2.0.1"))
    with other.entered():
        assert dropped("10.1.0.2", to="10.1.0.1")


def test_alternative_name_is_found_among_many_and_only_in_its_own_rule(lab):
    other = lab.neighbour()
    sh("ip link property add dev veth0 altname one altname two altname three altname four altname fifth")
    many = ",".join(f"eth{number}" for number in range(300))
    rules = f"[X-Alfwrapper {PORT}]\nInterface={many},fifth\n[X-Alfwrapper {PORT + 1}]\nInterface={many}\n"
    Program(lab, "run", "--rules", lab.write("rules", rules)).listen(PORT, PORT + 1)
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1") and dropped("10.1.0.2", PORT + 1, to="10.1.0.1")


def test_xdp_takes_an_alternative_name(lab):
    other = lab.neighbour()
    sh(f"ip link property add dev veth0 altname {LONG_NAME}")
    lab.serve("--allow", "any")
    lab.ok("xdp", "attach", LONG_NAME, "--mode", "generic", "--deny", "10.1.0.3")
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1") and dropped("10.1.0.3", to="10.1.0.1")
    lab.ok("xdp", "detach", LONG_NAME)


def test_member_of_a_bridge_gets_a_warning_since_its_packets_are_the_bridges(lab):
    other = lab.neighbour()
    sh("ip link add br0 up type bridge; ip link set veth0 master br0")
    sh("ip address flush dev veth0; ip address add 10.1.0.1/24 dev br0")
    assert "veth0 is part of br0" in lab.serve("--interface", "veth0").said()
    lab.serve("--interface", "br0", name="other", port=PORT + 1)
    with other.entered():
        assert served("10.1.0.2", PORT + 1, to="10.1.0.1") and dropped("10.1.0.2", to="10.1.0.1")


def test_keeper_has_no_privilege_and_ends_with_the_socket(lab):
    service = lab.serve("--interface", "lo")
    pid = lab.status()["keeper_pid"]
    facts = sh(f"cat /proc/{pid}/status")
    assert "CapPrm:\t0000000000000000" in facts and "Uid:\t65534" in facts
    assert f"PPid:\t{service.process.pid}\n" not in facts and str(pid) not in sh("ss -Hlntup")
    assert os.stat(f"/proc/{pid}/fd").st_uid == 0  # Not dumpable, so closed to others of its user.
    service.stop()
    eventually(lambda: not sh(f"cat /proc/{pid}/cmdline 2>/dev/null || true"))


def test_shutdown_ends_the_keeper_although_protect_ignores_its_signal(lab):
    lab.serve("--interface", "lo", before=["env", "--ignore-signal=TERM"])
    os.kill(pid := lab.status()["keeper_pid"], signal.SIGTERM)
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
