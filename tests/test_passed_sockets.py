"""Sockets that were open before alfwrapper came: passed to `run`, or held by a running program."""

import json
import os
import select
import socket
import struct
import subprocess

import pytest
from lab import PORT, PYTHON, client, connect, dropped, echoes, eventually, served, sh, tap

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


@pytest.mark.parametrize("way", [{}, {"user": 4321}], ids=["root", "no privilege"])
def test_guard_takes_a_dry_run_for_a_filter_only_when_told_to(lab, listener, datagrams, way):
    rules = ("--port", f"{PORT}:tcp", "--allow", "::1", "--dry-run", "--port", f"{PORT}:udp", "--allow", "::1")
    lab.ok("run", *rules, "--", "true", sockets=[listener, datagrams])
    lab.ok("run", "--", "true", sockets=[datagrams], **way)
    for sock in (listener, accepted(lab, listener, "127.0.0.3")):
        assert "only a dry run" in lab.fails("run", "--", "id", sockets=[sock], **way)
        lab.ok("run", "--dry-run", "--", "true", sockets=[sock], **way)
        lab.ok("run", "--", "true", sockets=[sock], env={"ALFWRAPPER_DRY_RUN": "yes"}, **way)
    with socket.create_server(("127.0.0.1", 80)) as bare:
        assert "has no filter" in lab.fails("run", "--dry-run", "--", "id", sockets=[bare], **way)


def test_guard_sees_a_dry_run_begin_and_end_with_a_reload(lab, listener):
    rules = lab.write("rules", "Allow=::1")
    lab.ok("run", "--name", "web", "--rules", rules, "--", "true", sockets=[listener])
    for text, status in (("Allow=::1\nDryRun=yes", 2), ("Allow=::1", 0)):
        lab.write("rules", text)
        lab.ok("reload", "web", "--force")
        assert lab.run("run", "--", "true", sockets=[listener]).returncode == status


def test_dry_run_of_the_last_release_is_recognised_by_its_own_service(lab, listener, last_release):
    words, how = ("run", "--allow", "::1", "--dry-run", "--", "true"), {"sockets": [listener], **WAYS["CAP_BPF"]}
    lab.ok(*words, env={"PYTHONPATH": str(last_release)}, **how)
    lab.ok(*words, **how)


def test_rules_for_a_port_that_no_passed_socket_has_are_refused(lab, listener):
    assert "for port 4243" in lab.fails("run", "--port", 4243, "--allow", "::1", "--", "id", sockets=[listener])
    lab.start("run", "--port", PORT, "--allow", "::1", "--", sockets=[listener])
    assert served("::1") and dropped("127.0.0.3")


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
    assert "to everyone" in lab.fails("attach", "--pid", pids[0], "--port", PORT, "--deny", "127.0.0.9")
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


def filters(lab):
    return {each["name"]: each for each in json.loads(lab.ok("status", "--json"))["filters"]}


@pytest.mark.parametrize("is_old", [False, True], ids=["current filter", "last release's filter"])
def test_second_attach_puts_a_new_worker_behind_the_same_filter(lab, last_release, is_old):
    words = ("attach", "--pid", worker(lab), "--port", PORT, "--name", "web", "--allow", "127.0.0.0/24")
    lab.ok(*words, env={"PYTHONPATH": str(last_release)} if is_old else {})
    lab.ok("deny", "web", "127.0.0.3")
    worker(lab)
    assert "2 sockets" in lab.ok(*words)
    lab.ok("deny", "web", "127.0.0.4")
    assert all(dropped("127.0.0.3") and dropped("127.0.0.4") and served("127.0.0.2") for _ in range(10))
    assert list(filters(lab)) == ["web"] and not lab.status()["problems"]


def test_second_attach_with_other_rules_says_that_they_replace_the_first(lab):
    words = ("attach", "--pid", worker(lab), "--port", PORT, "--name", "web", "--allow")
    lab.ok(*words, "127.0.0.2")
    assert "replace the earlier ones of web" in lab.run(*words, "127.0.0.3").stderr
    assert dropped("127.0.0.2") and served("127.0.0.3")


def test_keeper_stays_for_a_worker_that_joined(lab):
    first = worker(lab)
    words = ("attach", "--pid", first, "--port", PORT, "--name", "web", "--knock-key", lab.key())
    lab.ok(*words)
    worker(lab)
    lab.ok(*words)
    os.kill(first, 9)
    eventually(lambda: len(sh("ss -Hltn").splitlines()) == 1)
    select.select([], [], [], 1.2)
    assert lab.status()["keeper_pid"] and sh("ss -Hlun") and dropped("127.0.0.1")
    lab.ok("knock", "127.0.0.1", PORT, "--key", "laptop.key")


@pytest.mark.parametrize("call", [1, 2, 3], ids=["before the lock", "after one socket", "before the second lock"])
def test_second_attach_finishes_one_that_was_killed(lab, call):
    pids = [worker(lab) for _ in range(3)]
    words = ("attach", "--pid", pids[0], "--port", PORT, "--name", "web", "--allow", "127.0.0.0/24")
    script = f"""
import os, socket, sys
from alfwrapper import cli
calls = []
def setsockopt(sock, level, option, *rest):
    super(socket.socket, sock).setsockopt(level, option, *rest)
    if level == socket.SOL_SOCKET and option in (44, 50):  # SO_LOCK_FILTER and SO_ATTACH_BPF
        calls.append(option)
    if len(calls) == {call}:
        os._exit(9)
socket.socket.setsockopt = setsockopt
sys.argv = sys.argv[3:]
cli.main()
"""
    assert lab.run(*words, before=[PYTHON, "-c", script]).returncode == 9
    assert "did not finish" in lab.status()["problems"][0]
    lab.ok(*words)
    lab.ok("deny", "web", "127.0.0.3")
    assert all(dropped("127.0.0.3") and served("127.0.0.2") for _ in range(10))
    assert list(filters(lab)) == ["web"] and not lab.status()["problems"]


@pytest.mark.parametrize("blocking", [True, False])
def test_long_queue_is_listed_only_a_few_times(lab, blocking):
    listener = lab.enter_context(socket.create_server(("127.0.0.1", PORT), backlog=1000))
    listener.setblocking(blocking)
    *_, last = (lab.enter_context(connect(source)) for source in ["127.0.0.2"] * 300 + ["127.0.0.3", "127.0.0.2"])
    service = start(lab, [listener], before=["strace", "-D", "-e", "trace=socket", "-o", "trace"])
    assert echoes(last) and service.peers() == {"127.0.0.2"} and service.seen().count(("127.0.0.2", b"")) == 1
    assert 0 < (lab.folder / "trace").read_text().count("NETLINK_SOCK_DIAG") < 50
    assert os.get_blocking(listener.fileno()) == blocking


def test_queue_is_cleared_and_a_keeper_started_from_any_thread(lab, listener):
    script = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from alfwrapper import cli
sys.addaudithook(lambda event, _: event == "os.fork" and os._exit(9))
sys.argv = sys.argv[3:]
sys.exit(ThreadPoolExecutor().submit(cli.main).result())
"""
    rules = ("--name", "web", "--deny", "127.0.0.3", "--trust-interface", "vpn0")
    with connect("127.0.0.3"), connect("127.0.0.2"):
        lab.ok("attach", "--pid", os.getpid(), "--port", PORT, *rules, before=[PYTHON, "-c", script])
        with listener.accept()[0] as connection:
            assert connection.getpeername()[0] == "::ffff:127.0.0.2" and lab.status()["keeper_pid"]


@pytest.mark.parametrize("everyone", ["0.0.0.0/1,128.0.0.0/1", "::/1,8000::/1"])
def test_rules_that_allow_everyone_do_not_replace_closed_ones(lab, listener, everyone):
    lab.start("run", "--name", "web", "--rules", lab.write("rules", "Allow=127.0.0.2"), "--", sockets=[listener])
    assert "everyone" in lab.fails("run", "--allow", everyone, "--", "id", sockets=[listener])
    lab.write("rules", f"Allow={everyone}")
    assert "open a closed port" in lab.fails("reload", "web")
    assert served("127.0.0.2") and dropped("127.0.0.3") and dropped("2001:db8::3")


# Reads what each passed connection has, and answers a client on the first listener or on a port of its own.
RESUMING = f"""
import os, socket
passed = [socket.socket(fileno=3 + n) for n in range(int(os.environ["LISTEN_FDS"]))]
listeners = [sock for sock in passed if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
listener = listeners[0] if listeners else socket.create_server(("127.0.0.1", {PORT}))
def read(sock):
    try:
        return sock.recv(100).decode()
    except OSError:
        return "reset"
print(os.environ["LISTEN_FDNAMES"], *(read(sock) for sock in passed if sock not in listeners), flush=True)
while True:
    with listener.accept()[0] as connection:
        connection.send(connection.recv(100))
"""


def resume(lab, words, passed, names):
    process = lab.spawn("run", *words, "--", PYTHON, "-c", RESUMING, sockets=passed, env={"LISTEN_FDNAMES": names})
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.split()


def outgoing(lab):
    """A connection to a database, whose address the rules do not allow."""
    with socket.create_server(("127.0.0.9", 5432)) as database:
        ours = lab.enter_context(socket.create_connection(("127.0.0.9", 5432)))
        lab.enter_context(database.accept()[0]).send(b"row")
    return ours


def accepted(lab, listener, source):
    lab.enter_context(connect(source)).send(source.encode())
    return lab.enter_context(listener.accept()[0])


@pytest.mark.parametrize("words", [(), ("--allow", "127.0.0.2", "--rate", "99/s")], ids=["guard", "rules"])
def test_stored_connections_are_passed_back(lab, listener, words):
    denied = accepted(lab, listener, "127.0.0.3")
    lab.ok("run", "--allow", "127.0.0.2", "--rate", "99/s", "--", "true", sockets=[listener])
    passed, names = [listener, accepted(lab, listener, "127.0.0.2"), outgoing(lab), denied], "web.socket:stored:db:old"
    assert resume(lab, words, passed, names) == [names, "127.0.0.2", "row", "reset"]
    assert served("127.0.0.2") and dropped("127.0.0.3")


@pytest.mark.parametrize("listen", [("--listen", PORT), ()], ids=["listen", "whole program"])
def test_stored_connection_does_not_take_the_place_of_listeners(lab, listen):
    said = resume(lab, (*listen, "--name", "web", "--allow", "127.0.0.2"), [outgoing(lab)], "stored")
    assert said == ["web:stored" if listen else "stored", "row"] and served("127.0.0.2") and dropped("127.0.0.3")


@pytest.mark.parametrize("listen", [("--listen", PORT), ()], ids=["listen", "whole program"])
def test_stored_listener_is_filtered(lab, listener, listen):
    assert resume(lab, (*listen, "--name", "web", "--allow", "127.0.0.2"), [listener], "stored") == ["stored"]
    assert served("127.0.0.2") and dropped("127.0.0.3") and lab.status()["type"] == ("socket" if listen else "cgroup")
