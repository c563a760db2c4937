"""Sockets that were open before alfwrapper came: passed to `run`, or held by a running program."""

import select
import socket
import struct
import subprocess

import pytest
from lab import PORT, PYTHON, client, connect, dropped, echoes, eventually, served, tap

WAYS = {"root": {}, "CAP_BPF": {"user": 1234, "caps": ["bpf"]}, "no privilege": {"user": 1234}}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def listener(lab):
    return lab.enter_context(socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True))


@pytest.fixture
def datagrams(lab):
    sock = lab.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind(("0.0.0.0", PORT))
    return sock


def start(lab, sockets, allowed="127.0.0.2", **how):
    return lab.start("run", "--name", "web", "--allow", allowed, "--", sockets=sockets, **how)


@every_way
def test_allowed_client_that_started_the_service_is_served(lab, listener, way):
    with connect("127.0.0.3"), connect("2001:db8::3"), connect("127.0.0.2") as first:
        service = start(lab, [listener], **way)
        assert echoes(first)
    assert dropped("127.0.0.3") and service.peers() == {"127.0.0.2"}


@pytest.mark.parametrize("ending", ["open", "closed", "reset"])
def test_denied_client_behind_an_allowed_one_is_not_let_through(lab, listener, ending):
    with connect("127.0.0.2"), connect("127.0.0.3") as denied:
        denied.send(b"payload")
        denied.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", ending == "reset", 0))
        if ending != "open":
            denied.close()
        service = start(lab, [listener])
        assert served("127.0.0.2") and service.peers() == {"127.0.0.2"}


def test_half_open_connection_cannot_finish(lab, listener):
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 60)
    with connect("127.0.0.3") as denied:
        service = start(lab, [listener])
        denied.send(b"late")
        assert served("127.0.0.2") and service.peers() == {"127.0.0.2"}


@every_way
def test_queued_datagrams_are_judged(lab, datagrams, way):
    for source, data in (("127.0.0.3", b"x"), ("127.0.0.2", b""), ("127.0.0.3", b""), ("127.0.0.2", b"first")):
        tap(source, udp=True, data=data)
    service = start(lab, [datagrams], **way)
    assert dropped("127.0.0.3", udp=True) and served("127.0.0.2", udp=True)
    assert service.seen() == [("127.0.0.2", b"first"), ("127.0.0.2", b"ping")]


@every_way
def test_own_filter_is_recognised_after_a_restart(lab, listener, way):
    start(lab, [listener], **way).stop()
    with connect("127.0.0.2") as waiting:
        start(lab, [listener], **way)
        assert echoes(waiting) and dropped("127.0.0.3")


def test_restart_with_new_rules_swaps_them_and_judges_the_queue(lab, listener):
    start(lab, [listener]).stop()
    with connect("127.0.0.2"):
        service = start(lab, [listener], "127.0.0.3")
    assert served("127.0.0.3") and dropped("127.0.0.2") and service.peers() == {"127.0.0.3"}


def test_rules_that_cannot_be_swapped_are_an_error(lab, listener):
    start(lab, [listener], user=1234).stop()
    for how in ({}, {"user": 1234}):
        assert "locked with other rules" in lab.fails("run", "--allow", "::1", "--", "id", sockets=[listener], **how)


@every_way
def test_guard_starts_the_program_on_filtered_sockets_only(lab, listener, datagrams, way):
    assert "no IP socket" in lab.fails("run", "--", "id")
    assert "has no filter" in lab.fails("run", "--", "id", sockets=[listener])
    start(lab, [listener], **way).stop()
    datagrams.setsockopt(socket.SOL_SOCKET, 44, 1)  # Locked, with nothing on it.
    assert "has no filter" in lab.fails("run", "--", "id", sockets=[listener, datagrams])
    lab.start("run", "--", sockets=[listener], user=4321)
    assert served("127.0.0.2") and dropped("127.0.0.3")


def test_names_and_unix_sockets_pass_untouched(lab, listener):
    local = lab.enter_context(socket.socket(socket.AF_UNIX))
    script = "import os, socket; print(os.environ['LISTEN_FDNAMES'], socket.socket(fileno=3).family.name)"
    how = {"sockets": [local, listener], "env": {"LISTEN_FDNAMES": "admin:public"}}
    assert lab.ok("run", "--allow", "::1", "--", PYTHON, "-c", script, **how) == "admin:public AF_UNIX\n"


def test_connected_socket_is_judged_by_its_peer(lab, listener):
    with connect("127.0.0.2"), listener.accept()[0] as connection:
        how = {"sockets": [connection], "user": 1234}
        assert lab.ok("run", "--allow", "127.0.0.2", "--", "echo", "started", **how) == "started\n"
        assert "turned away" in lab.fails("run", "--allow", "127.0.0.3", "--", "id", **how)
        assert "turned away" in lab.fails("run", "--allow", "127.0.0.3", "--", "id", stdin=connection)
        assert "too late" in lab.fails("run", "--rate", "1/s", "--", "id", **how)
        assert "has no filter" in lab.fails("run", "--", "id", **how)


def test_mptcp_is_refused(lab):
    with socket.socket(proto=262) as sock:
        sock.bind(("127.0.0.1", PORT))
        sock.listen()
        assert "plain TCP and UDP" in lab.fails("run", "--allow", "::1", "--", "id", sockets=[sock])


WORKER = """
import socket
listener = socket.create_server(("127.0.0.1", 4242), reuse_port=True)
print(flush=True)
while True:
    with listener.accept()[0] as connection:
        connection.send(connection.recv(100))
"""


def worker(lab):
    process = lab.popen([PYTHON, "-c", WORKER], stdout=subprocess.PIPE)
    process.stdout.readline()
    return process.pid


def test_attach_filters_a_whole_reuseport_group(lab):
    pids = [worker(lab) for _ in range(3)]
    assert served("127.0.0.3")
    assert "no listener" in lab.fails("attach", "--pid", pids[0], "--port", 1, "--allow", "127.0.0.2")
    assert "3 sockets" in lab.ok("attach", "--pid", pids[0], "--port", PORT, "--name", "web", "--allow", "127.0.0.2")
    assert all(dropped("127.0.0.3") and served("127.0.0.2") for _ in range(15))
    assert "open it to everyone" in lab.fails("attach", "--pid", pids[0], "--port", PORT, "--deny", "127.0.0.9")
    worker(lab)
    assert "another socket shares" in eventually(lambda: lab.status()["problems"])[0]


def test_connected_udp_socket_gets_no_shortcut(lab, datagrams):
    start(lab, [datagrams]).stop()
    for source, arrives in (("127.0.0.3", False), ("127.0.0.2", True)):
        with client(source, udp=True) as peer:
            datagrams.connect(peer.getsockname())
            peer.sendto(b"x", datagrams.getsockname())
        assert bool(select.select([datagrams], [], [], 0.1)[0]) == arrives


def test_listener_on_standard_input_is_not_overlooked(lab, listener, datagrams):
    assert "passed too" in lab.fails("run", "--listen", 1, "--allow", "::1", "--", "id", stdin=listener)
    start(lab, [datagrams]).stop()
    assert "has no filter" in lab.fails("run", "--", "id", sockets=[datagrams], stdin=listener)
    start(lab, [datagrams], stdin=listener)
    assert dropped("127.0.0.3") and connect("127.0.0.2").close() is None


def test_attach_takes_each_port_and_names_what_it_leaves(lab):
    lab.enter_context(socket.create_server(("127.0.0.9", PORT)))
    script = WORKER.replace("print(", 'second = socket.create_server(("127.0.0.1", 80))\nprint(')
    process = lab.popen([PYTHON, "-c", script], stdout=subprocess.PIPE)
    process.stdout.readline()
    done = lab.run("attach", "--pid", process.pid, "--port", PORT, "--port", 80, "--allow", "127.0.0.2")
    assert f"listens on tcp:127.0.0.9:{PORT}" in done.stderr
    assert dropped("127.0.0.3") and dropped("127.0.0.3", 80) and served("127.0.0.2")
