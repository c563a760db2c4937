"""`test`: a capture played through the real filter."""

import json
import struct

import pytest
from lab import sh
from scapy.layers.dns import DNS, DNSQR, DNSRROPT
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt
from scapy.layers.l2 import ARP, CookedLinux, Dot1Q, Ether
from scapy.utils import wrpcap

from alfwrapper.knock import keys, token

START = 1_600_000_000
ETHERNET = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")


def ip(source, to=None):
    return IPv6(src=source, dst=to or "2001:db8::53") if ":" in source else IP(src=source, dst=to or "192.0.2.53")


def udp(source="10.0.0.1", data=b"x", port=53, to=None):
    return ip(source, to) / UDP(sport=4000, dport=port) / data


def tcp(source="10.0.0.1", flags="S", data=b"", port=22, source_port=4000, to=None):
    return ip(source, to) / TCP(sport=source_port, dport=port, flags=flags) / data


def replay(lab, packets, *words, times=None, link=ETHERNET):
    frames = [link / packet if link and Ether not in packet else packet for packet in packets]
    for number, frame in enumerate(frames):
        frame.time = START + (times[number] if times else 0)
    wrpcap(str(lab.folder / "in.pcap"), frames)
    return rows(lab, "in.pcap", *words)


def rows(lab, *words):
    found = [json.loads(line) for line in lab.ok("test", *words, "--json").splitlines()]
    assert [row["number"] for row in found] == list(range(1, len(found) + 1))
    return [f"{row['verdict']} {row['reason']}" for row in found]


PASS, FILTER, UNLISTED, OTHER = "pass passed", "drop filter", "drop unlisted", "pass unfiltered"


def test_stock_rules_judge_every_kind_of_packet(lab):
    cases = [
        (udp(), PASS),
        (tcp(), PASS),
        (tcp("10.9.0.1"), "drop denied"),
        (udp("2001:db8:1::1"), PASS),
        (tcp("2001:db8:2::1"), UNLISTED),
        (tcp("127.0.0.1", to="127.0.0.1", source_port=22), UNLISTED),
        (udp("::1", to="::1"), UNLISTED),
        (udp("fe80::1", to="ff02::fb"), UNLISTED),
        (udp(to="224.0.0.251"), PASS),
        (udp("0.0.0.0", to="255.255.255.255"), UNLISTED),
        (IP(src="10.0.0.1", dst="192.0.2.53", chksum=0) / UDP(chksum=1) / b"unfinished checksums", PASS),
        (ETHERNET / Dot1Q(vlan=5) / udp("10.9.0.2"), "drop denied"),
        (udp("224.0.0.1"), "drop invalid"),
        (ip("10.9.0.1") / ICMP(), OTHER),
        (ETHERNET / ARP(psrc="10.0.0.1", pdst="10.0.0.2", hwsrc="02:00:00:00:00:01"), OTHER),
        *zip(fragment(udp("10.9.0.3", bytes(2000)), 1400), ("pass fragment", "drop denied")),
    ]
    packets, expected = zip(*cases)
    assert replay(lab, packets, "--allow", "10.0.0.0/8 2001:db8:1::/48", "--deny", "10.9.0.0/16") == list(expected)
    text = lab.ok("test", "in.pcap", "--deny", "10.9.0.1").splitlines()
    assert text[2].split() == ["3", "drop", "denied", "10.9.0.1", ">", "tcp:192.0.2.53:22"]
    assert text[-1] == "total: 15 pass, 2 drop"


def test_nothing_reaches_the_network_that_the_command_started_in(lab):
    lab.neighbour()
    before = sh("grep ^Udp: /proc/self/net/snmp")
    assert replay(lab, [udp("10.1.0.2", to="10.1.0.1"), udp(to="127.0.0.1")], "--allow", "any") == [PASS] * 2
    assert sh("grep ^Udp: /proc/self/net/snmp") == before


def test_offsets_are_those_of_a_socket_and_connections_get_established(lab):
    text = """
    #include "alfwrapper_read.h"
    int filter(struct __sk_buff *skb)
    {
        if (ALF_TCP && !alf_established(skb))
            return ALF_PASS;
        if (load_byte(skb, ALF_LINK + 11) != 1)
            return ALF_DROP;
        return alf_read8(skb, alf_payload_offset(skb)) == '!' ? ALF_DROP : ALF_PASS;
    }
    """
    options = IP(src="10.0.0.1", dst="192.0.2.53", options=b"\1" * 8) / UDP()
    extension = ip("2001:db8::1") / IPv6ExtHdrDestOpt() / UDP()
    packets = [options / b"!", options / b"?", extension / b"!", extension / b"?"]
    expected = [FILTER, PASS] * 2
    for client, server in (("10.0.0.1", "192.0.2.53"), ("2001:db8::1", "2001:db8::53")):
        packets += [tcp(client), tcp(server, "SA", port=4000, source_port=22, to=client), tcp(client, "A")]
        packets += [tcp(client, "A", b"hello"), tcp(client, "A", b"!")]
        expected += [PASS, OTHER, PASS, "pass established", FILTER]
    assert replay(lab, packets, "--filter", lab.write("own.c", text)) == expected


def test_rates_and_knocks_follow_the_clock_of_the_capture(lab):
    assert replay(lab, [udp()] * 4, "--rate", "2/min", times=[0, 1, 2, 60]) == [PASS, PASS, "drop rate", PASS]

    packets = [tcp(), tcp(port=7000), udp(port=9000), tcp(), tcp()]
    found = replay(lab, packets, "--knock", "7000,9000:udp", times=[0, 1, 2, 3, 40])
    assert found == [UNLISTED, "drop knock", "drop granted", PASS, UNLISTED]

    signed = token.make(keys.read(str(lab.key())), 22, time_ms=(START + 1) * 1000)
    packets = [tcp(), udp(data=signed, port=22), tcp(), udp("10.0.0.2", signed, 22), tcp()]
    for words in (["--listen", 22], ["--port", "22:tcp"], []):
        found = replay(lab, packets, *words, "--knock-key", "laptop.key", times=[0, 1, 2, 3, 40])
        assert found == [UNLISTED, "drop granted", PASS, "drop replayed", UNLISTED]


def test_sections_listen_interfaces_and_dry_run(lab):
    packets = [tcp(), tcp(port=80), udp(port=22)]
    assert replay(lab, packets, "--port", "22:tcp", "--allow", "::1") == [UNLISTED, PASS, PASS]
    assert rows(lab, "in.pcap", "--listen", 80, "--allow", "::1") == [OTHER, UNLISTED, OTHER]
    assert rows(lab, "in.pcap", "--allow", "::1", "--dry-run") == ["pass unlisted"] * 3
    for rules, refusal in (
        (["--interface", "wg0"], "drop interface"),
        (["--filter", "interfaces.c", "--set", "interfaces,0,wg0"], FILTER),
    ):
        assert rows(lab, "in.pcap", *rules, "--via", "wg0") == [PASS] * 3
        assert rows(lab, "in.pcap", *rules, "--via", "eth0") == [refusal] * 3
        assert "give --via" in lab.fails("test", "in.pcap", *rules)
    assert rows(lab, "in.pcap", "--interface", "a-long-alternative", "--via", "a-long-alternative") == [PASS] * 3
    assert rows(lab, "in.pcap", "--mac", "02:00:00:00:00:01") == [PASS] * 3
    assert rows(lab, "in.pcap", "--mac", "02:00:00:00:00:02") == ["drop mac"] * 3


def block(order, kind, body):
    body += bytes(-len(body) % 4)
    return struct.pack(f"{order}II", kind, len(body) + 12) + body + struct.pack(f"{order}I", len(body) + 12)


@pytest.mark.parametrize("order", "<>")
def test_pcapng_may_mix_link_types(lab, order):
    cooked2 = struct.pack(">HxxIHBB8s", 0x0800, 1, 1, 0, 6, bytes(8))
    headers = {1: bytes(ETHERNET / IP())[:14], 101: b"", 0: b"\2\0\0\0", 113: bytes(CookedLinux()), 276: cooked2}
    data = block(order, 0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))
    for number, (link_type, header) in enumerate(headers.items()):
        data += block(order, 1, struct.pack(f"{order}HHI", link_type, 0, 65535))
        for source in ("10.0.0.1", "10.0.0.2"):
            frame = header + bytes(udp(source))
            data += block(order, 6, struct.pack(f"{order}5I", number, 0, 0, len(frame), len(frame)) + frame)
    assert rows(lab, lab.write("in.pcapng", data), "--allow", "10.0.0.1") == [PASS, UNLISTED] * len(headers)


def test_what_cannot_be_judged_truly_is_said(lab):
    whole = bytes(ETHERNET / udp(data=bytes(100)))
    reply = ip("192.0.2.53", "10.0.0.1") / UDP(sport=53, dport=4000)
    replay(lab, [Ether(whole[:60]), reply, tcp(flags="A")], "--allow", "any")
    said = lab.run("test", "in.pcap", "--allow", "any").stderr
    assert all(words in said for words in ("only in part", "look like replies", "handshake is not in the capture"))


def test_bad_input_gets_one_line(lab):
    replay(lab, [udp(), udp()], "--allow", "any")
    good = (lab.folder / "in.pcap").read_bytes()
    for content, cause in (
        (b"", "not a pcap"),
        (b"not a capture, but long enough for a header", "not a pcap"),
        (good + b"\1\2\3", "cut off after packet 2"),
        (good[:-5], "cut off after packet 1"),
        (good[:32] + b"\xf0\xff\xff\xff" + good[36:], "damaged or cut off before its first packet"),
        (good + struct.pack("<4I", 0, 0, 2**32 - 1, 60), "damaged or cut off after packet 2"),
        (b"\n\r\r\n\xf0\xff\xff\xff\x4d\x3c\x2b\x1a", "damaged or cut off before its first packet"),
        (good[:20] + struct.pack("<I", 105) + good[24:], "link type 105"),
    ):
        assert cause in lab.fails(
            "test", lab.write("bad", content), "--allow", "any", before=["prlimit", "--as=1000000000"]
        )
    assert "No such file" in lab.fails("test", "missing", "--allow", "any")
    assert "incoming packets only" in lab.fails("test", "in.pcap", "--connect-deny", "any")
    assert "as root" in lab.fails("test", "in.pcap", "--allow", "any", user=1234)


def test_dns_filter_passes_well_formed_queries_only(lab):
    def query(name="example.org", **fields):
        return bytes(DNS(rd=1, qd=DNSQR(qname=name), **fields))

    def named(labels):
        return query()[:12] + b"".join(bytes([size]) + b"a" * size for size in labels) + b"\0\0\1\0\1"

    good = [query(), query("."), query(ar=DNSRROPT()), query("0." * 32 + "ip6.arpa"), named([1] * 127)]
    bad = [b"", query(qr=1), query(opcode=5), query(qdcount=2), query(ancount=1), query(arcount=1), query() + b"x"]
    bad += [query()[:-1], query(ar=DNSRROPT())[:-1], named([64]), named([63] * 4), query()[:12] + b"\xc0\x0c\0\1\0\1"]
    packets = [udp(data=data) for data in good + bad] + [tcp(port=53)]
    assert replay(lab, packets, "--filter", "dns.c") == [PASS] * len(good) + [FILTER] * len(bad) + [PASS]


def test_wireguard_filter_passes_its_messages_only(lab):
    good = [(1, 148), (2, 92), (3, 64), (4, 32), (4, 1452)]
    bad = [(1, 149), (2, 148), (3, 63), (4, 31), (5, 32), (0, 32), (0x104, 32), (4, 2)]
    packets = [udp("2001:db8::1", struct.pack("<I", kind).ljust(size, b"\7")[:size]) for kind, size in good + bad]
    assert replay(lab, packets, "--filter", "wireguard.c") == [PASS] * len(good) + [FILTER] * len(bad)
