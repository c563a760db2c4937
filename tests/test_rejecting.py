"""Reject= refuses what the rules drop, and nothing else."""

import os
import select
import signal
import socket

import pytest
from lab import NOBODY, PORT, PYTHON, client, connect, dropped, eventually, inside, served, sh
from machine_lab import OTHER4, OTHER6, V4, V6, MachineLab

from alfwrapper.containers import rules as container_rules
from alfwrapper.containers.model import Container, Published, Subnet
from alfwrapper.errors import Error

# Echoes on the TCP and UDP port that it binds itself. "raw" also opens a raw socket for TCP.
SERVER = """
import select, socket, sys
host, port = sys.argv[1], int(sys.argv[2])
family = socket.AF_INET6 if ":" in host else socket.AF_INET
tcp = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
udp = socket.socket(family, socket.SOCK_DGRAM)
udp.bind((host, port))
raw = "raw" in sys.argv and socket.socket(type=socket.SOCK_RAW, proto=6)
print(flush=True)
while True:
    if udp in select.select([tcp, udp], [], [])[0]:
        udp.sendto(*udp.recvfrom(100))
    else:
        with tcp.accept()[0] as peer:
            peer.send(peer.recv(100))
"""


def bind(lab, cgroup, host="::", *words, port=PORT):
    process = lab.popen([*(inside(cgroup) if cgroup else ()), PYTHON, "-c", SERVER, host, port, *words], stdout=-1)
    assert process.stdout.readline() == "\n"
    return process


def whole_service(lab, *rules):
    lab.ok("attach", "--cgroup", path := lab.cgroup(), "--name", "web", *rules)
    return path


def refused(*where, **how):
    try:
        served(*where, **how)
    except ConnectionRefusedError:
        return True
    return False


def answers_sent():
    """What the keeper's raw sockets have sent is not counted anywhere, so this listens for it."""
    sniffer = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800))
    sniffer.setblocking(False)

    def sent():
        found = []
        while select.select([sniffer], [], [], 0)[0]:
            packet = sniffer.recv(100)
            if packet[9] == socket.IPPROTO_ICMP or (packet[9] == socket.IPPROTO_TCP and packet[33] & 4):
                found.append(socket.inet_ntoa(packet[16:20]))
        return found

    return sniffer, sent


@pytest.mark.parametrize("target", ["socket", "cgroup"])
def test_denied_clients_are_refused_and_allowed_ones_served(lab, target):
    other, rules = lab.neighbour(), ["--allow", "10.1.0.2 fd01::2 127.0.0.2 2001:db8::2", "--reject"]
    sh("ip addr add fe80::1/64 dev veth0")
    service = lab.serve(*rules) if target == "socket" else bind(lab, whole_service(lab, *rules))
    for udp in (False, True):
        assert refused("127.0.0.3", udp=udp) and refused("2001:db8::3", udp=udp) and served("127.0.0.2", udp=udp)
        with other.entered():
            for network in ("10.1.0.", "fd01::"):
                assert refused(f"{network}3", udp=udp, to=f"{network}1")
                assert served(f"{network}2", udp=udp, to=f"{network}1")
    with other.entered(), pytest.raises(ConnectionRefusedError):
        socket.create_connection(("fe80::1%eth0", PORT), 5)
    lab.ok("deny", "web", "127.0.0.2", "--no-keep")
    assert refused("127.0.0.2") and lab.status()["problems"] == [] and lab.drops().keys() == {"unlisted", "denied"}
    assert target == "cgroup" or service.peers().isdisjoint({"127.0.0.3", "10.1.0.3"})


def test_client_of_a_translated_port_is_refused_from_the_host(lab):
    """As for a container: the keeper is on the host, and the service in another namespace."""
    outside, container = lab.neighbour(), lab.neighbour("veth1", 2)
    sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
    sh("nft add table ip nat; nft 'add chain ip nat published { type nat hook prerouting priority -100; }'")
    sh(f"for kind in tcp udp; do nft add rule ip nat published $kind dport 80 dnat to 10.2.0.2:{PORT}; done")
    path = whole_service(lab, "--allow", "10.1.0.2", "--reject")
    with container.entered():
        sh("ip route add default via 10.2.0.1")
        bind(lab, path)
    sniffer, sent = answers_sent()
    with sniffer:
        with container.entered():
            assert dropped("127.0.0.3")
        with outside.entered():
            for udp in (False, True):
                assert refused("10.1.0.3", 80, udp, "10.1.0.1") and served("10.1.0.2", 80, udp, "10.1.0.1")
        assert "127.0.0.3" not in sent(), "on the host, the container's loopback addresses are someone else's"


def test_container_has_it_on_its_published_ports_too_and_needs_a_bridge():
    labels = {"alfwrapper.reject": "yes", "alfwrapper.80.allow": "192.0.2.10"}
    container = Container("docker", "0" * 64, "wiki", labels, {}, ports=(Published("::", 8080, 80),))
    with pytest.raises(Error, match=r"label alfwrapper\.reject: .* bridge networks"):
        container_rules.inner(container, None, False)
    container = container._replace(subnets=(Subnet("172.17.0.0/16", "172.17.0.1"),))
    outer = container_rules.outer(container, container_rules.inner(container, None, False))
    assert {("Reject", ""), ("Allow", "8080:tcp")} <= {(each.key, each.ports) for each in outer}


def test_machine_refuses_by_default_and_for_its_bans_but_leaves_a_services_drops_silent(lab):
    machine = MachineLab(lab)
    machine.agent().listen(80, 2049)
    machine.agent("web").listen(443)
    machine.close(sections := "[X-Alfwrapper 2049]\nAllow=10.1.0.2 fd01::2")
    machine.ok("attach", "--cgroup", machine.root / "web", "--allow", "10.1.0.0/24 fd01::2")
    machine.ok("deny", "machine", OTHER4[0], "--no-keep")
    assert machine.reached(80, 443, 2049) == [443, 2049]
    machine.reload(f"Reject=yes\n{sections}")
    with machine.far.entered():
        for port, (source, to) in (80, V4), (80, V6), (2049, OTHER6), (443, OTHER4):
            assert refused(source, port, False, to) and refused(source, port, True, to)
    assert machine.reached(443, 2049) == [443, 2049] and machine.reached(443, routes=[OTHER6]) == []


def test_other_programs_replies_broadcasts_and_the_rate_get_no_refusal(lab):
    other, path = lab.neighbour(), whole_service(lab, "--allow", "127.0.0.2", "--rate", "1/h", "--reject")
    bind(lab, path, "127.0.0.1", "raw")
    bind(lab, path, "0.0.0.0", port=PORT + 1)
    bind(lab, None, "127.0.0.9")
    sniffer, sent = answers_sent()
    with sniffer:
        assert served("127.0.0.3", to="127.0.0.9") and served("127.0.0.3", udp=True, to="127.0.0.9")
        ask = f"import socket; s = socket.socket(type=2); s.sendto(b'x', ('127.0.0.9', {PORT})); assert s.recv(1)"
        assert lab.popen([*inside(path), PYTHON, "-c", ask]).wait(30) == 0
        assert served("127.0.0.2", udp=True) and dropped("127.0.0.2", udp=True)
        before = lab.drops()["unlisted"]
        with other.entered(), client("10.1.0.3", udp=True) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            sock.sendto(b"x", ("10.1.0.255", PORT + 1))
        eventually(lambda: lab.drops()["unlisted"] > before)
        assert refused("127.0.0.4") and set(sent()) == {"127.0.0.4"}


def test_sections_follow_the_plain_one_unless_they_say_otherwise(lab):
    sections = {81: "", 82: "Reject=no", 83: "DryRun=yes", 84: f"Reject=no\nKnockKeyFile={lab.key()}"}
    text = "".join(f"[X-Alfwrapper {port}]\nAllow=127.0.0.2\n{more}\n" for port, more in sections.items())
    rules = lab.write("rules", f"[X-Alfwrapper]\nDeny=any\nReject=yes\n{text}")
    path = whole_service(lab, "--rules", rules)
    for port in (80, *sections):
        bind(lab, path, port=port)
    sniffer, sent = answers_sent()
    with sniffer:
        assert dropped("127.0.0.3", 82) and served("127.0.0.3", 83) and dropped("127.0.0.3", 84)
        assert refused("127.0.0.4", 80) and refused("127.0.0.4", 81) and set(sent()) == {"127.0.0.4"}
    lab.ok("knock", "127.0.0.1", 84, "--key", "laptop.key")


def test_reload_turns_it_on_and_off_and_replaces_a_dead_keeper(lab):
    bind(lab, whole_service(lab, "--rules", lab.write("rules", "Allow=127.0.0.2")))
    assert dropped("127.0.0.3")
    lab.write("rules", "Allow=127.0.0.2\nReject=yes")
    lab.ok("reload", "web")
    assert refused("127.0.0.3")
    os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
    assert "Reject=" in eventually(lambda: lab.status()["problems"])[0] and dropped("127.0.0.3")
    lab.ok("reload", "web")
    assert refused("127.0.0.3")
    lab.write("rules", "Allow=127.0.0.2\nReject=no")
    lab.ok("reload", "web")
    assert dropped("127.0.0.3") and connect("127.0.0.2").close() is None


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("Reject=yes\nKnockSourcePorts=7000 8000", "knocking again; remove Reject="),
        ("Reject=yes\nDeny=any\n[X-Alfwrapper 22]\nKnock=7000 8000 9000", "write Reject=no in the section for port 22"),
        ("Reject=yes\nFilter=subnets.c", "your own filter"),
        ("Reject=maybe\nAllow=::1", "yes"),
    ],
)
def test_rules_with_which_it_cannot_work_are_an_error(lab, rules, cause):
    said = lab.fails("check", "--rules", lab.write("rules", f"[X-Alfwrapper]\n{rules}"))
    assert "rules:2: Reject=" in said and cause in said


def test_places_where_it_cannot_work_are_an_error(lab):
    rules = ["--deny", "10.1.0.3", "--reject"]
    assert "--reject: XDP" in lab.fails("check", "--xdp", *rules)
    run = ["run", "--listen", PORT, *rules, "--", "true"]
    assert "--reject: this needs root" in lab.fails(*run, user=NOBODY)
    assert "CAP_NET_RAW" in lab.fails(*run, user=NOBODY, caps=["bpf"])
    lab.serve(*rules, "--deny", "127.0.0.3", user=NOBODY, caps=["bpf", "net_raw"])
    assert refused("127.0.0.3") and served("127.0.0.2")
