"""Sequences of source ports and of destination ports."""

import socket
import time

import pytest
from lab import PORT, client, connect, dropped, echoes, eventually, loopback, served, sh, tap

A, B, C = 7000, 9000, 8000
SOURCES = ["127.0.0.2", "2001:db8::2"]


class Door:
    """Either kind of sequence, behind the same few calls."""

    def __init__(self, lab, kind):
        self.lab, self.kind = lab, kind
        self.client_flag = "--sequence" if kind == "--knock" else "--source-ports"

    def serve(self, *rules):
        return self.lab.serve(self.kind, f"{A},{B},{C}", *rules)

    def knock(self, source, *ports):
        for port in ports:
            tap(source, port) if self.kind == "--knock" else tap(source, source_port=port)


@pytest.fixture(params=["--knock", "--knock-source-ports"])
def door(lab, request):
    return Door(lab, request.param)


@pytest.mark.parametrize("source", SOURCES)
def test_wrong_order_starts_over_and_repeats_do_no_harm(door, source):
    service = door.serve()
    door.knock(source, A, C, B)
    assert dropped(source)
    door.knock(source, A, C, B, C)
    assert dropped(source)
    door.knock(source, A, C, B, A, B, C)
    assert served(source) and served(source, udp=True)
    door.knock("127.0.0.3", A, A, B, B, C)
    assert served("127.0.0.3") and dropped("127.0.0.4")
    assert service.peers() == {source, "127.0.0.3"}


def test_few_strays_are_tolerated_but_no_sweep_opens(door):
    door.lab.serve(door.kind, "7000,7010,7020")
    door.knock("127.0.0.2", *range(6990, 7030), *range(7030, 6990, -1))
    assert dropped("127.0.0.2")
    door.knock("127.0.0.2", 7000, 80, 81, 7010, 443, 7020)
    assert served("127.0.0.2")


def test_slow_sequence_expires(door):
    door.serve("--knock-timeout", "500ms")
    door.knock("127.0.0.2", A, B)
    time.sleep(0.6)
    door.knock("127.0.0.2", C)
    door.knock("127.0.0.3", A, B, C)
    assert dropped("127.0.0.2") and served("127.0.0.3")


def test_connection_survives_expired_knock(door):
    door.serve("--knock-open", "1s")
    door.knock("127.0.0.2", A, B, C)
    with connect("127.0.0.2") as sock:
        time.sleep(1.1)
        assert dropped("127.0.0.2") and echoes(sock)


def test_knocking_again_renews_the_one_grant(door):
    door.serve("--knock-open", "100s")
    door.knock("127.0.0.2", A, B, C)
    time.sleep(1)
    renewed = time.monotonic()
    door.knock("127.0.0.2", A, B, C)
    (grant,) = door.lab.status()["grants"]
    assert grant["prefix"] == "127.0.0.2" and grant["seconds_left"] >= 99.9 - (time.monotonic() - renewed)


def test_flood_of_first_knocks_locks_no_one_out(door):
    door.serve("--knock-timeout", "5min", "--knock-open", "5min")
    door.knock("127.0.0.2", A, B, C)
    door.knock("127.0.0.3", A, B)
    for number in range(20_000):
        door.knock(f"127.1.{number >> 8}.{number & 255}", A)
    door.knock("127.0.0.3", C)
    assert served("127.0.0.2") and served("127.0.0.3") and dropped("127.1.0.1")


def test_allowed_needs_no_knock_and_denied_cannot_knock(door):
    door.serve("--allow", "127.0.0.2", "--deny", "127.0.0.3")
    door.knock("127.0.0.3", A, B, C)
    assert served("127.0.0.2") and dropped("127.0.0.3") and not door.lab.status()["grants"]


def test_wide_grant_covers_the_clients_network(door):
    door.serve("--knock-wide", "--deny", "127.0.1.66")
    for source in ("127.0.1.2", "2001:db8:0:1::2"):
        door.knock(source, A, B, C)
    assert served("127.0.1.255") and served("2001:db8:0:1:ffff::")
    assert dropped("127.0.2.0") and dropped("2001:db8:0:2::") and dropped("127.0.1.66")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_own_client_opens_and_confirms(door, host):
    door.serve()
    assert "did not open" in door.lab.fails("knock", host, PORT, door.client_flag, f"{A},{C},{B}", "--timeout", "1s")
    assert "is open" in door.lab.ok("knock", host, PORT, door.client_flag, f"{A},{B},{C}", user=1234)
    assert served(host)


@pytest.mark.parametrize(("flag", "host"), [("-4", "127.0.0.1"), ("-6", "::1")])
def test_stock_knock_client_opens_a_mixed_sequence(lab, flag, host):
    lab.serve("--knock", f"{A},{B}:udp,{C}")
    sh(f"knock {flag} {host} {A} {B} {C}")
    assert dropped(host)
    sh(f"knock {flag} {host} {A} {B}:udp {C}")
    assert served(host)


@pytest.mark.parametrize("source", SOURCES)
def test_knock_ports_answer_as_closed(lab, source):
    lab.serve("--knock", f"{A},{B}:udp")
    with pytest.raises(ConnectionRefusedError):
        connect(source, A)
    with client(source, udp=True) as sock, pytest.raises(ConnectionRefusedError):
        sock.settimeout(5)
        sock.connect((loopback(source), B))
        echoes(sock)
    assert served(source)


def test_knocks_combine_with_interface(lab):
    other = lab.neighbour()
    lab.serve("--knock", f"{A},{B}", "--interface", "veth0")
    for port in (A, B):
        tap("127.0.0.2", port)
    with other.entered():
        assert dropped("10.1.0.2", to="10.1.0.1")
        sh(f"knock 10.1.0.1 {A} {B}")
        eventually(lambda: not dropped("10.1.0.2", to="10.1.0.1"))
    assert dropped("127.0.0.2") and [grant["prefix"] for grant in lab.status()["grants"]] == ["10.1.0.2"]


def test_client_says_when_nothing_listens_or_the_name_is_wrong(lab):
    assert "nothing listens" in lab.fails("knock", "127.0.0.1", PORT, "--sequence", f"{A},{B}")
    assert "check the name" in lab.fails("knock", "a..b", PORT, "--sequence", f"{A},{B}")
    with socket.create_server(("0.0.0.0", A)):
        assert "must be free" in lab.fails("knock", "127.0.0.1", PORT, "--source-ports", A)


def test_changed_sequence_voids_grants_and_half_finished_knocks(door):
    key = "Knock" if door.kind == "--knock" else "KnockSourcePorts"
    door.lab.serve("--rules", door.lab.write("rules", f"KnockTimeout=1h\n{key}={A},{B},{C}"))
    door.knock("127.0.0.2", A, B, C)
    door.knock("127.0.0.3", A, B)
    door.lab.write("rules", f"{key}=1000,3000,2000")
    door.lab.ok("reload", "web")
    door.knock("127.0.0.3", 2000)
    door.knock("127.0.0.4", 1000, 3000, 2000)
    assert dropped("127.0.0.2") and dropped("127.0.0.3") and served("127.0.0.4")


def test_wide_client_may_change_address_and_forget_finds_its_grant(door):
    door.serve("--knock-wide")
    for host, port in enumerate((A, B, C), 5):
        door.knock(f"127.0.1.{host}", port)
    assert served("127.0.1.8")
    door.lab.ok("forget", "web", "127.0.1.5")
    assert dropped("127.0.1.5")
