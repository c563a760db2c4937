"""UDP on a whole service: clients, the service's own requests, and the replies to both."""

import random
import select
import socket
import struct

import pytest
from lab import PORT, client, dropped, eventually, loopback, served, sh, tap
from own_ports import Program, upstream

from alfwrapper.bpf import layouts
from alfwrapper.enforce import running

FRIEND, STRANGER = "127.0.0.2", "127.0.0.3"
RUN = ("run", "--name", "web")
REFUSED = "PermissionError"
SERVER = f"sockets['udp', {PORT}]"
IP_PKTINFO = 8


def peer(lab, source, port=0):
    sock = lab.enter_context(client(source, udp=True, source_port=port))
    sock.settimeout(5)
    return sock


def address(sock):
    """As the service's dual-stack socket names it."""
    host, port = sock.getsockname()[:2]
    return (host if ":" in host else f"::ffff:{host}", port)


class Exchange:
    """Sends one datagram, and waits until it is echoed or the filter has counted its drop."""

    def __init__(self):
        self._counters = running.find("web").loaded["counters"]
        reasons = ("denied", "unlisted", "rate")
        self._keys = [layouts.REASONS.index(reason).to_bytes(4, "little") for reason in reasons]

    def drops(self):
        return sum(sum(memoryview(self._counters.get(key)).cast("Q")) for key in self._keys)

    def __call__(self, sock, port=PORT, to=None):
        before = self.drops()
        sock.sendto(b"ping", (to or loopback(sock.getsockname()[0]), port))
        eventually(lambda: select.select([sock], [], [], 0.005)[0] or self.drops() > before)
        return bool(select.select([sock], [], [], 0)[0]) and sock.recv(100) == b"ping"


def push(program, sock):
    """The service sends unasked. Gives whether that arrived."""
    return program(f"{SERVER}.sendto(b'push', {address(sock)})") == 4 and sock.recv(100) == b"push"


def crowd(numbers, port=PORT):
    """A datagram from each of these addresses, counted from 127.16.0.0, and its echo."""
    for start in range(0, len(numbers), 64):
        with client("0.0.0.0", udp=True) as sock:
            sock.settimeout(20)
            for number in (some := numbers[start : start + 64]):
                source = struct.pack(">4xI4x", 0x7F100000 + number)
                sock.sendmsg([b"ping"], [(socket.IPPROTO_IP, IP_PKTINFO, source)], 0, ("127.0.0.1", port))
            assert [sock.recv(100) for _ in some] == [b"ping"] * len(some)


def let_minutes_pass():
    """Moves the stamps of all clients back by about a minute and a half."""
    memory = running.find("web").loaded["peers"].memory()
    stamps = memoryview(memory)[layouts.Peers.by_our_port.offset :].cast("H")
    for place, stamp in enumerate(stamps):
        if stamp:
            stamps[place] = (stamp - 6) % 65536


def test_no_crowd_lets_a_denied_source_in_or_costs_anyone_a_reply(lab):
    """Clients are ten times the cells of an array of stamps, and requests ten times the size of their table."""
    chance, size = random.Random(0), 10 * 65536

    def write(*allowed):
        return lab.write(
            "rules", f"Allow=127.16.0.0/12 {' '.join(allowed)}\nConnectAllow=127.0.0.5 127.32.0.0/12 2001:db8::5"
        )

    hosts = [*(f"127.0.1.{n}" for n in range(1, 5)), *(f"2001:db8:1::{n}" for n in range(1, 5))]
    allowed, banned = set(hosts), set()
    program = Program(lab, *RUN, "--rules", write(*allowed)).listen(PORT)
    exchange, regulars = Exchange(), {host: peer(lab, host) for host in hosts}
    trunk, stranger = peer(lab, "127.0.0.5"), peer(lab, STRANGER)
    program("sockets.update(busy=_make('udp', '0.0.0.0'))")
    assert all(map(exchange, regulars.values())) and push(program, trunk)

    for start in range(0, size, size // 8):
        host = chance.choice(hosts)
        if chance.random() < 0.5:
            lab.ok("forget" if host in banned else "deny", "web", host)
            banned ^= {host}
        else:
            allowed ^= {host}
            write(*allowed)
            lab.ok("reload", "web")
        waiting = chance.choice(sorted(allowed - banned))
        assert exchange(regulars[waiting])
        let_go = program(f"sockets.update(asking=_make('udp')) or sockets['asking'].sendto(b'?', {address(trunk)})")
        asker = trunk.recvfrom(100)[1]

        crowd(range(start, start + size // 8))
        asked = f"((str(0x7F200000 + n), 9) for n in range({start}, {start + size // 64}))"
        assert program(f"sum(sockets['busy'].sendto(b'?', to) for to in {asked})") == size // 64
        program("peers.clear()")

        trunk.sendto(b"late", asker)
        assert (let_go, program("sockets['asking'].recv(100).decode()")) == (1, "late")
        assert push(program, regulars[waiting]), "an answer that took its time"
        for host, sock in regulars.items():
            if program(f"{SERVER}.sendto(b'push', {address(sock)})") != REFUSED:
                assert sock.recv(100) == b"push"
            assert exchange(sock) == (host in allowed - banned), host
        assert push(program, trunk) and exchange(trunk) and not exchange(stranger)
        upstream(lab, port := 5300 + start // (size // 8))
        assert {program.ask(how, to, port) for how in ("udp", "sendto") for to in ("127.0.0.5", "2001:db8::5")} == {
            "ping"
        }
        assert set(program("peers")) == {*allowed - banned, "127.0.0.5"}
    assert banned and allowed != set(hosts), "the seed must bring both"


@pytest.mark.parametrize("how", ["sendto", "connect"])
@pytest.mark.parametrize("why", ["ban", "reload", "rate"])
def test_what_the_service_sends_to_a_client_does_not_let_it_back_in(lab, why, how):
    rules = lab.write("rules", f"Allow={FRIEND} 127.16.0.0/12\nRate=2/h")
    program = Program(lab, *RUN, "--rules", rules).listen(PORT)
    exchange, sock = Exchange(), peer(lab, FRIEND)
    assert exchange(sock)
    if why == "ban":
        lab.ok("deny", "web", FRIEND)
    elif why == "reload":
        lab.write("rules", "Allow=127.16.0.0/12\nRate=2/h")
        lab.ok("reload", "web")
    else:
        assert exchange(sock)
    crowd(range(17_000))
    if how == "connect":
        program(f"{SERVER}.connect({address(sock)})")
    for _ in range(3):
        assert push(program, sock) and not exchange(sock)
        let_minutes_pass()


@pytest.mark.parametrize("how", ["sendto", "connect"])
def test_ban_holds_against_a_peer_that_the_service_wrote_to_first_unless_it_is_trusted(lab, how):
    program = Program(lab, *RUN, "--allow", FRIEND, "--trust", "127.0.0.4").listen(PORT)
    exchange, socks = Exchange(), [peer(lab, STRANGER), peer(lab, "127.0.0.4")]
    for sock, is_trusted in zip(socks, (False, True)):
        host = sock.getsockname()[0]
        if how == "connect":
            program(f"{SERVER}.connect({address(sock)})")
        assert push(program, sock) and exchange(sock)
        lab.run("deny", "web", f"{host}/31")
        assert push(program, sock) and exchange(sock) == is_trusted
        lab.ok("forget", "web", f"{host}/31")
        assert exchange(sock)


def test_admitting_everyone_lets_the_service_send_only_to_those_who_wrote_lately(lab):
    program = Program(lab, *RUN, "--allow", "any", "--connect-deny", "any").listen(PORT, 5000)
    exchange, sock = Exchange(), peer(lab, FRIEND)
    assert not push(program, sock) and exchange(sock) and push(program, sock)
    assert not push(program, peer(lab, FRIEND)) and not push(program, peer(lab, STRANGER, address(sock)[1]))
    let_minutes_pass()
    assert push(program, sock)
    let_minutes_pass()
    assert not push(program, sock) and exchange(sock)

    crowd(range(70_000))
    assert push(program, sock) and program(f"sockets['udp', 5000].sendto(b'x', {address(sock)})") == REFUSED
    assert not push(program, peer(lab, FRIEND, 53)) and not push(program, peer(lab, "127.9.0.2", address(sock)[1]))


def test_after_a_first_attach_a_denied_client_stays_out_although_the_service_keeps_sending(lab):
    path = lab.cgroup()
    program, own = Program(lab, cgroup=path).listen(PORT), peer(lab, "127.0.0.5")
    program(f"sockets.update(own=_make('udp')) or sockets['own'].connect({address(own)})")
    program("_background(_serve, sockets['own'])")
    lab.ok("attach", "--cgroup", path, "--name", "web", "--allow", FRIEND)
    exchange, pushed, talking = Exchange(), peer(lab, STRANGER), peer(lab, STRANGER)
    assert push(program, pushed) and not exchange(talking)
    with running.find("web").loaded["peers"].memory() as memory:
        memory[:8] = bytes(8)  # The sockets have settled.
    for _ in range(3):
        assert all(push(program, sock) and not exchange(sock) for sock in (pushed, talking))
        let_minutes_pass()
    assert push(program, new := peer(lab, STRANGER)) and exchange(new) and served(FRIEND, udp=True)
    assert exchange(own, program("sockets['own'].getsockname()[1]"))


@pytest.mark.parametrize(
    ("group", "source", "here"),
    [
        ("10.1.0.255", "10.1.0.2", "10.1.0.1"),
        ("10.7.0.15", "10.7.0.2", "10.7.0.1"),
        ("255.255.255.255", "10.1.0.2", "10.1.0.1"),
        ("239.255.255.250", "10.1.0.2", "10.1.0.1"),
        ("ff02::c", "fd01::2", "fd01::1"),
    ],
)
def test_answers_to_a_broadcast_or_multicast_reach_the_asking_socket_alone(lab, group, source, here):
    other = lab.neighbour()
    sh("ip addr add 10.7.0.1/28 dev veth0; ip route add default via 10.1.0.2; ip -6 route add default via fd01::2")
    program = Program(lab, *RUN, "--allow", FRIEND).listen(PORT, 5000)
    with other.entered():
        sh("ip addr add 10.7.0.2/28 dev eth0; ip addr add 192.0.2.9 dev eth0; ip addr add 2001:db9::9 dev eth0")
        answerer, far = peer(lab, source, 1900), peer(lab, "2001:db9::9" if ":" in group else "192.0.2.9", 1900)
    exchange = Exchange()

    def ask():
        program(f"{SERVER}.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)")
        assert program(f"{SERVER}.sendto(b'who', ({group if ':' in group else '::ffff:' + group!r}, 1900))") == 3

    assert not exchange(answerer, to=here)
    ask()
    assert exchange(answerer, to=here) and not exchange(answerer, 5000, here) and not exchange(far, to=here)
    lab.ok("deny", "web", source)
    ask()
    assert not exchange(answerer, to=here)
    lab.ok("forget", "web", source)
    if group == "10.1.0.255":  # The service's echoes do not keep the way open.
        eventually(lambda: not exchange(answerer, to=here))


def test_echo_to_a_multicast_s_answer_on_a_high_port_does_not_keep_the_way_open(lab):
    other = lab.neighbour()
    sh("ip route add default via 10.1.0.2")
    program = Program(lab, *RUN, "--allow", FRIEND).listen(41234)
    with other.entered():
        answerer = peer(lab, "10.1.0.2")
    exchange = Exchange()
    assert program("sockets['udp', 41234].sendto(b'who', ('::ffff:239.1.1.1', 1900))") == 3
    assert exchange(answerer, 41234, "10.1.0.1")
    eventually(lambda: not exchange(answerer, 41234, "10.1.0.1"))


def test_ipv6_socket_that_is_connected_to_an_ipv4_peer_outlives_a_reload_and_reaches_no_other(lab):
    program = Program(lab, *RUN, "--rules", lab.write("rules", "ConnectAllow=127.0.0.5"))
    program("sockets.update(own=socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))")
    listener = peer(lab, "127.0.0.5", 5000)
    assert program("sockets['own'].connect(('::ffff:127.0.0.5', 5000))") is None
    lab.write("rules", "ConnectAllow=127.0.0.9")
    lab.ok("reload", "web")
    assert program("sockets['own'].send(b'ping')") == 4 and listener.recv(9) == b"ping"
    for where in (("::ffff:127.0.0.5", 5001), ("::ffff:127.0.0.6", 5000)):
        assert program(f"sockets['own'].sendto(b'ping', {where})") == REFUSED


def test_address_that_only_looks_like_a_broadcast_opens_nothing_for_its_neighbours(lab):
    program = Program(lab, *RUN, "--allow", FRIEND).listen(PORT)
    exchange, asked = Exchange(), peer(lab, "127.0.0.255")
    assert push(program, asked) and exchange(asked) and not exchange(peer(lab, STRANGER))


def test_tftp_server_may_answer_from_a_new_port_to_the_asking_socket_alone(lab):
    program = Program(lab, *RUN, "--allow", FRIEND).listen(PORT, 5000)
    exchange, transfer = Exchange(), peer(lab, STRANGER)
    assert not exchange(peer(lab, "127.0.0.4", 69)) and not exchange(transfer)
    assert push(program, peer(lab, STRANGER, 69))
    assert not exchange(transfer, 5000) and not exchange(peer(lab, "127.0.0.4"))
    assert exchange(transfer) and exchange(transfer) and not exchange(peer(lab, STRANGER))


def test_raw_udp_socket_gets_what_the_rules_of_the_datagram_s_port_admit(lab):
    program = Program(lab, *RUN, "--port", PORT, "--allow", FRIEND)
    program("sockets.update(raw=socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP))")
    for source, port in ((STRANGER, PORT), (FRIEND, PORT), ("127.0.0.4", 5000)):
        tap(source, port, udp=True)
    assert program("[sockets['raw'].recvfrom(100)[1][0] for _ in range(2)]") == [FRIEND, "127.0.0.4"]


@pytest.mark.parametrize("where", [(), ("--listen", PORT, "--listen", f"udp:{PORT}")])
@pytest.mark.parametrize("rule", ["--rate", "--flow-rate"])
def test_tcp_and_udp_have_a_budget_each_and_flow_rate_counts_only_new_flows(lab, rule, where):
    program = Program(lab, *RUN, *where, rule, "2/h")
    if where:
        program(f"inherit('tcp', {PORT}, 3), inherit('udp', {PORT}, 4)")
    else:
        program.listen(PORT)
    exchange = Exchange()
    for source in (FRIEND, "2001:db8::2"):
        first, second, third = (peer(lab, source) for _ in range(3))
        assert sum(exchange(first) for _ in range(200)) == (2 if rule == "--rate" else 200)
        assert [exchange(each) for each in (second, third, third, first)] == [
            rule != "--rate",
            False,
            False,
            rule != "--rate",
        ]
        assert served(source) and served(source) and dropped(source)


def test_flow_rate_and_rate_hold_together_each_in_its_own_section(lab):
    limits = ("--port", PORT, "--flow-rate", "1/h", "--rate", "5/h", "--port", 5000, "--flow-rate", "2/h")
    Program(lab, *RUN, *limits).listen(PORT, 5000)
    exchange, socks = Exchange(), [peer(lab, FRIEND) for _ in range(3)]
    assert [exchange(sock) for sock in socks] == [True, False, False]
    assert sum(exchange(socks[0]) for _ in range(9)) == 4
    assert [exchange(sock, 5000) for sock in socks] == [True, True, False]


@pytest.mark.parametrize("where", [(), ("--listen", PORT)])
def test_service_can_bind_the_udp_port_on_which_the_keeper_hears_tokens(lab, where):
    program = Program(lab, *RUN, *where, "--knock-key", lab.key(), "--allow", FRIEND, "--user", "nobody")
    program(f"inherit('tcp', {PORT}, 3)" if where else f"listen('tcp', {PORT})")
    eventually(lambda: sh(f"ss -Hlnu sport = :{PORT}"))
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as outsider, pytest.raises(OSError, match="in use"):
        outsider.bind(("::", PORT))
    assert program(f"sockets.update(late=_make('udp', '0.0.0.0')) or sockets['late'].bind(('', {PORT}))") is None
    program("_background(_serve, sockets['late'])")
    eventually(lambda: len(sh(f"ss -Hlnu sport = :{PORT}").splitlines()) == 1)
    assert served(FRIEND, udp=True) and dropped(STRANGER)
    lab.ok("knock", "127.0.0.1", PORT, "--key", "laptop.key", *(() if where else ["--udp"]))
    assert served("127.0.0.1")


def test_guard_adds_no_table_of_peers_and_one_program(lab):
    Program(lab, *RUN, "--listen", PORT, "--listen", f"udp:{PORT}", "--allow", FRIEND)
    found = running.find("web")
    assert not found.loaded.maps.keys() & {"peers", "flows", "histories"}
    assert len(sh(f"bpftool cgroup show {found.loaded.attachments[0].path}").splitlines()) == 2


def test_filter_of_the_last_release_gets_the_new_programs_at_a_reload_and_keeps_its_state(lab, last_release):
    rules = lab.write("rules", f"Allow={FRIEND} 127.0.0.4\nConnectAllow=127.0.0.5")
    program = Program(lab, *RUN, "--rules", rules, env={"PYTHONPATH": str(last_release)}).listen(PORT)
    exchange, trunk, friend, former = Exchange(), peer(lab, "127.0.0.5"), peer(lab, FRIEND), peer(lab, "127.0.0.4")
    assert push(program, trunk) and exchange(friend) and exchange(former)
    lab.write("rules", f"Allow={FRIEND}\nConnectAllow=127.0.0.4/31\nFlowRate=9/s")
    lab.ok("reload", "web")
    assert exchange(trunk) and exchange(friend) and push(program, former) and not exchange(former)
    lab.ok("deny", "web", "127.0.0.5")
    assert not exchange(trunk) and lab.status()["problems"] == []
    lab.ok("detach", "web")
    assert exchange(former)
