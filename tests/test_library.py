"""The Python interface."""

import contextlib
import inspect
import ipaddress
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from lab import PORT, PYTHON, ROOT, as_user, client, connect, dropped, eventually, served, sh, tap
from test_without_root import Broker

import alfwrapper
from alfwrapper.rules.model import Place
from alfwrapper.rules.table import RULES


def arrives(sock, source):
    """Whether a datagram or a connection from there reaches the socket."""
    is_udp = sock.type == socket.SOCK_DGRAM
    with client(source, is_udp) as sender:
        sender.settimeout(0.1)
        with contextlib.suppress(socket.timeout):
            sender.connect(("127.0.0.1", sock.getsockname()[1]))
            sender.send(b"x")
        sock.settimeout(0.1)
        try:
            data, peer = sock.recvfrom(10) if is_udp else sock.accept()
        except socket.timeout:
            return False
        if not is_udp:
            data.close()
        return peer[0].endswith(source)


def open_up(sock, port=PORT):
    sock.bind(("", port))
    if sock.type == socket.SOCK_STREAM:
        sock.listen()
    return sock


def python(lab, script, *prefix, **env):
    process = lab.popen([*prefix, PYTHON, "-c", script], env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return process.communicate(timeout=120)


def test_every_rule_but_the_machines_own_is_a_keyword():
    keywords = set(inspect.signature(alfwrapper.attach).parameters) - {"sock", "name", "rules"}
    assert keywords == {rule.flag[2:].replace("-", "_") for rule in RULES.values() if rule.places != Place.MACHINE}


def test_import_loads_nothing_else(lab):
    script = "import sys; before = {*sys.modules}; import alfwrapper; print({*sys.modules} - before)"
    assert python(lab, script) == ("{'alfwrapper'}\n", "")


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
@pytest.mark.parametrize("is_open", [False, True], ids=["before bind", "after listen"])
def test_rules_and_live_entries_hold(lab, kind, is_open, capfd):
    sock = lab.enter_context(socket.socket(socket.AF_INET6, kind))
    if is_open:
        open_up(sock)
        tap("127.0.1.1", udp=kind == socket.SOCK_DGRAM)  # It is queued before the filter is on.
    with ThreadPoolExecutor(4) as threads:
        firewall = threads.submit(alfwrapper.attach, sock, allow=["127.0.0.1/24"], rate="99/s", name="web").result()
        list(threads.map(lambda n: firewall.deny(f"127.0.0.{n}", seconds=600), range(10, 20)))
    assert os.get_blocking(sock.fileno())
    if not is_open:
        open_up(sock)
    assert arrives(sock, "127.0.0.2") and not arrives(sock, "127.0.1.1") and not arrives(sock, "127.0.0.10")
    firewall.forget("::ffff:127.0.0.10")
    firewall.allow([ipaddress.ip_network("127.0.1.0/24")])
    assert arrives(sock, "127.0.0.10") and arrives(sock, "127.0.1.1")
    status, shown = firewall.status(), lab.status()
    assert len(status["live"]) == len(shown["live"]) == 10 and status["dropped"]["denied"] == 1
    assert status.keys() == shown.keys() and status["addresses"] == shown["addresses"]
    assert capfd.readouterr() == ("", "")


def test_bans_return_to_the_next_socket_of_that_name(lab):
    for is_first in (True, False):
        with open_up(socket.socket(type=socket.SOCK_DGRAM)) as sock:
            firewall = alfwrapper.attach(sock, allow="127.0.0.0/24", name="kept")
            if is_first:
                firewall.deny("127.0.0.3", seconds=600)
                firewall.deny("127.0.0.4", keep=False)
                firewall.allow("127.0.1.1")
                firewall.allow("127.0.1.2", keep=True)
            sources = ("127.0.0.3", "127.0.0.4", "127.0.1.1", "127.0.1.2")
            assert [arrives(sock, source) for source in sources] == [False, not is_first, is_first, True]


def test_section_that_misses_the_socket_is_refused(lab):
    rules = lab.write("rules", "[X-Alfwrapper 80]\nAllow=127.0.0.2\n[X-Alfwrapper 443]\nAllow=any\n")
    with socket.socket() as sock:
        with pytest.raises(alfwrapper.Error, match=r"call bind\(\) first"):
            alfwrapper.attach(sock, rules=rules)
        with pytest.raises(alfwrapper.Error, match=r"for port 80 443, but the socket is .*:8080"):
            alfwrapper.attach(open_up(sock, 8080), rules=rules)
    with open_up(socket.socket(), 80) as sock:
        alfwrapper.attach(sock, rules=rules)
        assert arrives(sock, "127.0.0.2") and not arrives(sock, "127.0.0.3")


def test_knocks_are_heard_when_the_socket_listens_later(lab):
    sock = lab.enter_context(socket.socket())
    firewall = alfwrapper.attach(sock, knock=[7000, 9000, 8000], knock_key=lab.key(), knock_open=60, interface="lo")
    open_up(sock)
    assert firewall.status()["keeper_pid"] and not arrives(sock, "127.0.0.2")
    for port in (7000, 9000, 8000):
        tap("127.0.0.2", port)
    assert arrives(sock, "127.0.0.2") and not arrives(sock, "127.0.0.1")
    lab.ok("knock", "--key", "laptop.key", "127.0.0.1", PORT)
    assert len(firewall.status()["grants"]) == 2


def test_sockets_that_do_not_listen_yet_get_different_names(lab):
    first, second = (alfwrapper.attach(lab.enter_context(socket.socket()), allow="any") for _ in range(2))
    assert first.status()["name"] != second.status()["name"]


def test_chosen_name_is_taken_even_before_its_socket_listens(lab):
    first, second = (lab.enter_context(socket.socket()) for _ in range(2))
    alfwrapper.attach(first, allow="any", name="twice")
    with pytest.raises(alfwrapper.Error, match="pick another"):
        alfwrapper.attach(second, allow="any", name="twice")
    with pytest.raises(alfwrapper.Error, match="dict"):
        alfwrapper.attach(second, allow={"127.0.0.2": False})
    first.close()
    assert alfwrapper.attach(second, allow="any", name="twice").status()["name"] == "twice"


def test_bad_input_raises_and_leaves_the_socket_usable(lab):
    sock = open_up(lab.enter_context(socket.socket()))
    for rules, cause in (
        ({}, "no rules"),
        ({"allow": "10.0.0.0/33"}, "32 bits"),
        ({"allow": [], "rate": "1/s"}, "the list is empty"),
        ({"allow": b"::1"}, "type bytes"),
        ({"allow": "::1", "dry_run": "no"}, "True or False"),
        ({"allow": "::1", "name": "a b"}, "a name has"),
        ({"deny_file": "/nonexistent"}, "No such file"),
        ({"connect_deny": "any"}, "cannot enforce"),
        ({"rules": lab.write("out.rules", "ConnectDeny=any")}, "ConnectDeny"),
        ({"deny_port": [23]}, "cannot enforce"),
    ):
        with pytest.raises(alfwrapper.Error, match=cause):
            alfwrapper.attach(sock, **rules)
    with connect("127.0.0.2") as connection, socket.socket(socket.AF_UNIX) as unix:
        sock.accept()[0].close()
        firewall = alfwrapper.attach(sock, deny="127.0.0.3")
        for other, cause in ((connection, "handshake"), (unix, "TCP and UDP"), (sock, "already has a filter")):
            with pytest.raises(alfwrapper.Error, match=cause):
                alfwrapper.attach(other, deny="127.0.0.2")
    for address, seconds in (("nonsense", None), ("", None), ("127.0.0.2", 0), ("127.0.0.2", float("nan"))):
        with pytest.raises(alfwrapper.Error):
            firewall.deny(address, seconds=seconds)
    assert arrives(sock, "127.0.0.2") and not arrives(sock, "127.0.0.3")


SERVER = f"""
import os, socket, alfwrapper
socket.setdefaulttimeout(30)
sock = socket.socket(type=socket.SOCK_DGRAM)
firewall = alfwrapper.attach(sock, allow="127.0.0.0/24")
sock.bind(("", {PORT}))
other = socket.create_server(("", {PORT + 1}))
if os.getuid() == 0:
    os.setuid(1234)
try:
    firewall.deny("127.0.0.3")
    print(len(firewall.status()["live"]), flush=True)
except alfwrapper.Error as error:
    print(error, flush=True)
while True:
    sock.sendto(*sock.recvfrom(10))
"""


@pytest.mark.parametrize("privilege", ["root dropped", "root dropped, no home", "CAP_BPF", "broker", "none"])
def test_works_with_less_privilege(lab, privilege):
    prefix = [] if "root" in privilege else as_user(1234, "bpf") if privilege == "CAP_BPF" else as_user(1234)
    if privilege == "broker":
        Broker(lab)
    env = {"XDG_STATE_HOME": "/root/state" if "no home" in privilege else f"{lab.folder}/state/1234"}
    env["TMPDIR"] = f"{lab.folder}/state"
    server = lab.popen([*prefix, PYTHON, "-c", SERVER], env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = server.stdout.readline()
    if privilege == "none":
        assert said.startswith("without privilege the rules are fixed")
    else:
        assert said == "1\n" and dropped("127.0.0.3", udp=True)
    assert served("127.0.0.2", udp=True) and dropped("127.0.1.2", udp=True)


def test_example_in_the_manual_runs_from_an_installed_wheel(lab, wheel):
    venv = lab.folder / "venv"
    sh(f"{PYTHON} -m venv --without-pip {venv}")
    (packages,) = venv.glob("lib/*/site-packages")
    sh(f"{PYTHON} -m pip -q install --root-user-action=ignore --no-index --target {packages} {wheel}")
    assert (packages / "alfwrapper/py.typed").exists()
    page = (ROOT / "docs/programming.md").read_text()
    example = re.search(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    lab.write("server.py", example)
    server = lab.popen([venv / "bin/python", "server.py"], {"PYTHONPATH": ""}, stderr=subprocess.PIPE)
    eventually(lambda: ":4242 " in sh("ss -lnt") or server.poll() is not None, 60)
    assert served("127.0.0.2") and dropped("2001:db8::2")
    with connect("127.0.0.2") as abuser:
        abuser.send(b"GET /wp-login.php")
        assert abuser.recv(100) == b""
    assert dropped("127.0.0.2") and served("127.0.0.3")
    server.kill()
    assert server.stderr.read() == ""
