"""A whole program, filtered on its cgroup, and the guard on a filtered socket's port."""

import json
import os
import socket
import struct
import threading
from pathlib import Path

import pytest
from lab import PORT, client, connect, dropped, echoes, eventually, inside, served, sh, tap
from own_ports import Program, upstream
from test_without_root import ALICE, BOB, ENABLE, Broker, ask

from alfwrapper.bpf.broker import wire
from alfwrapper.kernel import cgroups

FRIEND, STRANGER = "127.0.0.2", "127.0.0.3"
RUN = ("run", "--name", "web")


def assert_filtered(port=PORT, kinds=(False, True)):
    for udp in kinds:
        assert served(FRIEND, port, udp) and dropped(STRANGER, port, udp)


def test_rules_cover_ports_that_a_wrapped_child_opens_closes_and_opens_again(lab):
    parent = lab.cgroup()
    rules = ("--allow", FRIEND, "--allow", "2001:db8::2", "--user", "nobody")
    program = Program(lab, *RUN, *rules, cgroup=parent, wrapper=["sh", "-c", '"$@"; exit 7', "sh"]).listen(PORT)
    assert_filtered()
    assert served("2001:db8::2") and dropped("2001:db8::3") and dropped("2001:db8::3", udp=True)
    program(f"close('tcp', {PORT}), close('udp', {PORT})")
    program.listen(PORT, 5000)
    assert_filtered()
    assert_filtered(5000)
    assert program("peers") == [FRIEND, "2001:db8::2"]
    assert program(
        "os.getuid(), [n for n in os.listdir('/proc/self/fd') if 'bpf' in os.path.realpath(f'/proc/self/fd/{n}')]"
    ) == [65534, []]
    report = lab.status()
    assert (report["type"], report["problems"]) == ("cgroup", []) and "udp:[::]:5000" in report["addresses"]
    assert program.end() == "" and program.process.returncode == 7
    eventually(lambda: not [each for each in parent.iterdir() if each.is_dir()])
    assert "no filters" in lab.ok("status")


def test_mptcp_listener_is_filtered_for_both_kinds_of_client(lab):
    Program(lab, *RUN, "--allow", FRIEND).listen(PORT, kinds=["mptcp"])
    assert_filtered(kinds=[False])
    for source in (FRIEND, STRANGER):
        with socket.socket(proto=262) as sock:
            sock.bind((source, 0))
            sock.settimeout(5 if source == FRIEND else 0.2)
            assert (sock.connect_ex(("127.0.0.1", PORT)) == 0) == (source == FRIEND)


@pytest.mark.parametrize("how", ["tcp", "mptcp", "udp", "sendto", "control"])
def test_own_connections_and_their_replies_are_untouched(lab, how):
    upstream(lab, 5300)
    program = Program(lab, *RUN, "--deny", "any", "--interface", "wg0").listen(PORT)
    for host in ("127.0.0.5", "2001:db8::5", "::ffff:127.0.0.5"):
        assert program.ask(how, host, 5300) == "ping"
    assert dropped("127.0.0.5") and dropped("127.0.0.5", udp=True)


def test_answer_to_a_client_does_not_outlast_its_ban(lab):
    program = Program(lab, *RUN, "--allow", FRIEND).listen(PORT)
    with client(FRIEND, udp=True) as sock:
        sock.settimeout(5)
        sock.connect(("127.0.0.1", PORT))
        assert echoes(sock)
        for code in ("None", f"sockets['udp', {PORT}].connect(('::ffff:{FRIEND}', {sock.getsockname()[1]}))"):
            program(code)
            lab.ok("deny", "web", FRIEND)
            sock.settimeout(0.2)
            with pytest.raises(socket.timeout):
                echoes(sock)
            lab.ok("forget", "web", FRIEND)
            sock.settimeout(5)
            assert echoes(sock)


def test_datagram_opens_the_way_only_for_its_own_peer_and_port(lab):
    program = Program(lab, *RUN, "--allow", FRIEND).listen(PORT, 5000)
    program(f"sockets['udp', {PORT}].sendto(b'hello', ('::ffff:{STRANGER}', 7000))")
    for source_port, port, passes in ((7001, PORT, False), (7000, 5000, False), (7000, PORT, True)):
        tap(STRANGER, port, udp=True, source_port=source_port)
        assert served(FRIEND, port, udp=True) and (STRANGER in program("peers")) == passes


def test_attach_covers_a_running_program_and_detach_lets_it_go(lab):
    path = lab.cgroup()
    program = Program(lab, cgroup=path).listen(PORT)
    stop = threading.Event()
    with client(STRANGER, udp=True) as talker, connect(STRANGER) as earlier:
        talker.connect(("127.0.0.1", PORT))

        def talk():  # Some of its requests are answered after the filter is on.
            for _ in range(200_000):
                if not stop.wait(0.0002):
                    talker.send(b"x")

        threading.Thread(target=talk).start()
        lab.callback(stop.set)
        lab.ok("attach", "--cgroup", path, "--name", "web", "--allow", FRIEND)
        assert served(FRIEND, udp=True)
        program("peers.clear()")
        assert_filtered()
        assert program("peers") == [FRIEND] and echoes(earlier)
        stop.set()
        assert "ended: 1" in lab.ok("deny", "web", STRANGER, "--kill")
    lab.ok("attach", "--cgroup", path, "--allow", "127.0.0.4")
    assert served("127.0.0.4") and dropped(FRIEND) and len(json.loads(lab.ok("status", "--json"))["filters"]) == 1
    lab.ok("detach", "web")
    assert served(STRANGER) and sh(f"bpftool cgroup show {path}").strip() == ""


def test_attach_refuses_what_it_would_not_cover(lab):
    path, program = lab.cgroup(), Program(lab).listen(PORT, kinds=["tcp"])
    cgroups.move(program.pid, str(path))
    assert "was created outside" in lab.fails("attach", "--cgroup", path, "--allow", FRIEND)
    assert "not a cgroup v2" in lab.fails("attach", "--cgroup", lab.folder, "--allow", FRIEND)
    assert "whole service" in lab.fails("attach", "--cgroup", lab.cgroup(), "--filter", "subnets.c")
    assert "whole service" in lab.fails("run", "--filter", "subnets.c", "--", "true")
    lab.serve("--allow", FRIEND, port=5000)
    assert "locked on its sockets" in lab.fails("detach", "web")


def test_root_cgroup_is_never_opened_for_a_filter():
    with pytest.raises(Exception, match="root cgroup"):
        cgroups.open_folder(cgroups.mount_point())


@pytest.mark.parametrize(
    ("change", "cause"), [("umount {}", "not mounted"), ("mount -o remount,bind,ro {}", "Read-only file system")]
)
def test_without_a_usable_cgroup_v2_the_program_is_not_started(lab, change, cause):
    private = ["unshare", "-m", "sh", "-ec", f'{change.format(cgroups.mount_point())}; exec "$@"', "sh"]
    assert cause in lab.fails("run", "--allow", FRIEND, "--", "echo", "started", before=private)
    assert any(line.startswith("lacks") and "cgroup" in line for line in lab.ok("doctor", before=private).splitlines())
    done = lab.run("run", "--listen", PORT, "--allow", FRIEND, "--", "echo", "started", before=private)
    assert (done.stdout, done.stderr) == ("started\n", "")


def test_failed_start_leaves_no_cgroup(lab):
    parent = lab.cgroup()
    for words in (["--allow", "nonsense"], ["--listen", "192.0.2.1:80", "--allow", FRIEND]):
        lab.fails("run", *words, "--", "true", before=inside(parent))
        assert not [each for each in parent.iterdir() if each.is_dir()]


def test_interfaces_macs_rates_and_dry_runs_work(lab):
    one, two = lab.neighbour(), lab.neighbour("veth1", 2)
    rules = lab.write("rules", "Interface=veth0\n")
    Program(lab, *RUN, "--rules", rules).listen(PORT)

    def passing():
        with one.entered():
            first = not dropped("10.1.0.2", to="10.1.0.1") and not dropped("fd01::2", udp=True, to="fd01::1")
        with two.entered():
            return first, not dropped("10.2.0.2", to="10.2.0.1")

    eventually(lambda: passing() == (True, False))
    lab.ok("deny", "web", "10.9.9.9")
    for text, expected in (
        ("MAC=02:00:00:00:02:02", (False, True)),
        ("MAC=02:00:00:00:02:02\nTrustInterface=veth0", (True, True)),
        ("Interface=lo\nDryRun=yes", (True, True)),
        ("Interface=lo\nRate=2/h", (False, False)),
    ):
        lab.write("rules", text)
        lab.ok("reload", "web", "--force")
        assert passing() == expected, text
    assert served(FRIEND) and served(FRIEND) and dropped(FRIEND) and served(STRANGER)
    report = lab.status()
    assert [entry["prefix"] for entry in report["live"]] == ["10.9.9.9"] and report["problems"] == []


def test_all_three_knocks_open_a_port_that_came_later(lab):
    knocks = ("--knock-key", lab.key(), "--knock", "7000,9000:udp,8000", "--knock-source-ports", "7100,7200")
    program = Program(lab, *RUN, *knocks, "--user", "nobody").listen(PORT, kinds=["tcp"])
    keeper = lab.status()["keeper_pid"]
    eventually(lambda: sh(f"ss -Hlnu sport = :{PORT}"))
    for words in (
        ["--key", "laptop.key"],
        ["--key", "laptop.key", "--udp"],
        ["--sequence", "7000,9000:udp,8000"],
        ["--source-ports", "7100,7200"],
    ):
        assert dropped("::1")
        lab.ok("knock", "::1", PORT, *words)
        assert served("::1") and dropped(STRANGER)
        lab.ok("forget", "web", "::1")
    program.end()
    eventually(lambda: not os.path.exists(f"/proc/{keeper}/fd/0"))


def test_extension_headers_hide_no_packet_from_the_rate_limit(lab):
    Program(lab, *RUN, "--rate", "1/h").listen(PORT)
    for udp, source in ((False, "2001:db8:1::1"), (True, "2001:db8:2::1")):
        outcomes = []
        for _ in range(2):
            with client(source, udp) as sock:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, struct.pack("BBBB12x", 0, 1, 0x1E, 12))
                sock.settimeout(0.3 if outcomes else 5)
                try:
                    sock.connect(("::1", PORT))
                    outcomes.append(echoes(sock))
                except socket.timeout:
                    outcomes.append(False)
        assert outcomes == [True, False]


def test_program_cannot_retake_a_listen_port(lab):
    program = Program(lab, *RUN, "--listen", PORT, "--listen", f"udp:{PORT}", "--allow", FRIEND, "--user", "nobody")
    program("os.close(3), os.close(4)")
    program.listen(PORT, 5000)
    assert_filtered()
    assert served(STRANGER, 5000)
    lab.ok("deny", "web", FRIEND)
    assert dropped(FRIEND) and dropped(FRIEND, udp=True)


def test_port_that_is_retaken_behind_an_own_filter_gets_nothing(lab):
    own = ("--filter", "subnets.c", "--set", f"allow4,0,{FRIEND}")
    program = Program(lab, *RUN, "--listen", PORT, *own)
    program(f"inherit('tcp', {PORT}, 3)")
    assert_filtered(kinds=[False])
    program(f"close('tcp', {PORT})")
    program.listen(PORT, 5000, kinds=["tcp"])
    assert not served(STRANGER, wait=0.3) and not served(FRIEND, wait=0.3)  # Such a guard counts nothing.
    assert served(STRANGER, 5000) and program("peers") == [FRIEND, STRANGER]


def test_user_needs_the_broker_and_gets_only_their_own_cgroups(lab):
    own = lab.cgroup(owner=ALICE)
    assert ENABLE in lab.fails("run", "--allow", FRIEND, "--", "true", user=ALICE, before=inside(own))
    Broker(lab)
    rules = lab.write("rules", f"Allow={FRIEND}")
    program = Program(lab, *RUN, "--rules", rules, user=ALICE, cgroup=own).listen(PORT)
    assert_filtered()
    lab.write("rules", f"Allow={FRIEND}\nKnockKeyFile={lab.key(user=ALICE)}\nConnectDeny=127.0.0.5")
    lab.ok("reload", "web", user=ALICE)
    lab.ok("knock", "::1", PORT, "--key", "laptop.key")
    assert_filtered()
    assert program.ask("tcp", "127.0.0.5", 1) == "PermissionError"
    for path in (lab.cgroup(), lab.cgroup(owner=BOB)):
        assert "not yours" in lab.fails("attach", "--cgroup", path, "--deny", "any", user=ALICE)
        assert sh(f"bpftool cgroup show {path}").strip() == ""
    assert "no such filter" in lab.fails("detach", f"{ALICE}/web", user=BOB)
    lab.ok("detach", "web", user=ALICE)
    assert served(STRANGER)


def test_broker_hands_out_no_cgroup_program(lab):
    Broker(lab)
    path = lab.cgroup(owner=ALICE)
    lab.ok("attach", "--cgroup", path, "--connect-deny", "127.0.0.5", user=ALICE)
    assert "connect" in sh(f"bpftool cgroup show {path}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        os.seteuid(ALICE)
        try:
            channel.connect(wire.PATH)
        finally:
            os.seteuid(0)
        channel.send(wire.Request(wire.LIST).packed())
        kinds = []
        while fds := socket.recv_fds(channel, wire.MAX_REPLY, wire.MAX_FDS)[1]:
            for fd in fds:
                info = Path(f"/proc/self/fdinfo/{fd}").read_text()
                kinds += [line for line in info.splitlines() if line.startswith(("prog_type", "map_type"))]
                os.close(fd)
    assert kinds and not {"prog_type:\t8", "prog_type:\t18"} & set(kinds)
    assert ask(ALICE, wire.Request(wire.ATTACH, 1).packed()).status == wire.REFUSED
