"""What C filters and `test` rely on in the kernels that users run."""

import base64
import subprocess

import pytest
from guest_scene import INSIDE
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

pytestmark = pytest.mark.only_on("debian12")


def test_own_filter_is_replayed_and_its_reads_load_with_cap_bpf_alone(scene, tmp_path):
    query = UDP(sport=4000, dport=53) / DNS(qd=DNSQR(qname="example.org"))
    four, six = IP(src="10.0.0.1", dst="192.0.2.53"), IPv6(src="2001:db8::1", dst="2001:db8::53")
    packets = [four / query, six / query, four / UDP(sport=4000, dport=53) / b"junk"]
    packets += [six / TCP(dport=53, flags=flags) for flags in "SAA"]
    wrpcap(str(tmp_path / "in.pcap"), [Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / p for p in packets])
    # dpkt is pure Python, so the guest borrows this machine's.
    words = ["tar", "cz", "--exclude=*.pyc", "-C", tmp_path, "in.pcap", "-C", "/usr/lib/python3/dist-packages", "dpkt"]
    scene.file("/tmp/replay.b64", base64.b64encode(subprocess.check_output(words)).decode())
    scene.afterwards("rm -rf /tmp/replay")
    said = scene.output(
        f"""
        mkdir /tmp/replay; cd /tmp/replay; base64 -d ../replay.b64 | tar xz
        mv dpkt /usr/lib/python3/dist-packages
        alfwrapper test in.pcap --rate 2/s --filter dns.c | awk '/^[0-9]/ {{ print $3 }}'
        rm -r /usr/lib/python3/dist-packages/dpkt
        setpriv --reuid=alice --inh-caps=+bpf --ambient-caps=+bpf \
            alfwrapper run --listen udp:4999 --filter {INSIDE}/reads.c -- echo started
        """,
    )
    assert said.split() == ["passed", "passed", "filter", "passed", "passed", "established", "started"]
