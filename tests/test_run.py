import json
import os
import signal
import socket
import subprocess

import pytest
from as_unit import in_service
from compiled import use_a_copy
from lab import NOBODY, PORT, PYTHON, as_user, connect, dropped, echoes, eventually, served, sh


@pytest.mark.parametrize("udp", [False, True])
def test_only_allowed_sources_reach_the_program(lab, udp):
    service = lab.serve("--user", "nobody", "--allow", "127.0.1.0/24,2001:db8:1::/48", "--deny", "127.0.1.9")
    for source in ("127.0.1.9", "127.0.2.0", "127.0.0.255", "2001:db8:2::", "::1"):
        assert dropped(source, udp=udp)
    allowed = {"127.0.1.0", "127.0.1.255", "2001:db8:1::", "2001:db8:1:ffff:ffff:ffff:ffff:ffff"}
    assert all(served(source, udp=udp) for source in allowed)
    assert service.peers() == allowed


def test_deny_alone_lets_everyone_else_in(lab):
    lab.write("feed.txt", "# a feed\n127.0.0.9\t3\n2001:db8::/64\t1\n")
    lab.serve("--deny-file", "feed.txt")
    assert dropped("127.0.0.9") and dropped("2001:db8::5")
    assert served("127.0.0.10") and served("2001:db8:0:1::")


def test_each_family_can_have_its_own_socket_on_one_port(lab):
    lab.start("run", "--listen", f"[::]:{PORT}", "--listen", f"0.0.0.0:{PORT}", "--allow", "127.0.0.2 ::1", "--")
    assert served("127.0.0.2") and served("::1")
    assert dropped("127.0.0.3") and dropped("2001:db8::1")


def test_program_gets_its_sockets_and_nothing_else(lab):
    key = lab.key()
    rules = ("--allow", "::1", "--interface", "lo", "--knock-key", key, "--knock", "7000,9000")
    script = "ls /proc/$$/fd; cat /proc/$$/task/*/children; echo; cat /proc/$$/status; env; echo SELF=$$"
    before = ["setpriv", "--groups=0,4", "--inh-caps=+bpf", "--ambient-caps=+bpf"]
    words = ("run", "--listen", PORT, "--listen", "udp:53", "--name", "web", "--user", "nobody", *rules)
    lines = lab.ok(*words, "--", "sh", "-c", script, before=before).splitlines()
    assert lines[:5] == ["0", "1", "2", "3", "4"] and len(lines[5].split()) == 1  # Its one child is cat.
    facts = dict(
        line.replace(":\t", "=", 1).strip().split("=", 1) for line in lines[6:] if "=" in line or ":\t" in line
    )
    assert {facts[name] for name in ("CapInh", "CapPrm", "CapEff", "CapAmb")} == {"0" * 16}
    assert not int(facts["SigIgn"], 16) & (1 << 12 | 1 << 24)  # SIGPIPE and SIGXFSZ
    assert set(f"{facts['Uid']} {facts['Gid']} {facts['Groups']}".split()) == {str(NOBODY)}
    assert (facts["LISTEN_FDS"], facts["LISTEN_FDNAMES"], facts["LISTEN_PID"]) == ("2", "web:web", facts["SELF"])
    assert "LC_CTYPE" not in facts


def test_closed_standard_descriptors_leak_no_map(lab):
    before = ["sh", "-c", 'exec "$@" <&- 2>&-', "sh"]
    listing = lab.ok("run", "--listen", PORT, "--allow", "any", "--", "ls", "-l", "/proc/self/fd", before=before)
    assert "socket:" in listing and "bpf" not in listing


def test_program_cannot_take_the_filter_off(lab):
    script = "import socket; s = socket.socket(fileno=3); s.setsockopt(socket.SOL_SOCKET, 27, 0)"
    assert "PermissionError" in lab.run("run", "--listen", PORT, "--allow", "::1", "--", PYTHON, "-c", script).stderr


def test_inetd_runs_a_program_per_connection(lab):
    script = 'echo "$REMOTE_ADDR $(id -u)" $(ls /proc/$$/fd | head -n 3; ls -l /proc/$$/fd | grep -c bpf); exec cat'
    lab.spawn("run", "--listen", PORT, "--inetd", "--user", "nobody", "--allow", "127.0.0.2", "--", "sh", "-c", script)
    eventually(lambda: sh("ss -Hltn"))
    with connect("127.0.0.2") as first, connect("127.0.0.2") as second:
        for sock in (second, first):
            assert sock.recv(100) == b"127.0.0.2 65534 0 1 2 0\n" and echoes(sock)
    assert dropped("127.0.0.3")


BAD = [
    ("--allow 10.0.0.0/33", "at most 32 bits"),
    ("--allow example.org", "not an address"),
    ("--deny 10.0.0.0,255.0.0.0", "netmask"),
    ("--deny 10.0.0.0,0.0.0.255", "netmask"),
    ("--interface lo,Allow=::1", "a line of its own"),
    ("--allow=", "empty"),
    ("--allow ,", "empty"),
    ("--allow any --user=", "empty"),
    ("", "no rules"),
    ("--dry-run", "no rules"),
    ("--allow any --listen 70000", "1 to 65535"),
    ("--allow any --listen ::1:80", "[::]:4242"),
    ("--allow any --listen 192.0.2.1:80", "an address of this machine"),
    ("--allow any --user nosuchuser", "no such user"),
    ("--allow any --name a/b", "letters"),
    ("--allow-file missing.txt", "missing.txt"),
    ("--allow-file /dev/null", "/dev/null"),
    ("--allow-file /dev/zero", "/dev/zero"),
    ("--interface eth*", "interface name"),
    ("--interface wg+", "patterns"),
    ("--allow any --trust-interface ~wan0", "negation"),
    ("--mac 02:00", "MAC address"),
    ("--rate 10", "like 10/s"),
    ("--knock 7000,7001,7002", "port scan"),
    ("--knock 7000,9000 --deny any", "cannot knock"),
    ("--knock 7000", "port scan"),
    ("--knock 7000,9000,7000", "only once"),
    ("--allow any --knock-open 5s", "does nothing without"),
    ("--allow any --set a,1,2", "does nothing without"),
    ("--deny-port 23", "only XDP"),
    ("--allow any --inetd --listen udp:53", "TCP connections only"),
    ("--port 4243 --allow ::1", "for port 4243, but the sockets have 4242:tcp"),
    ("--port 4242:udp --allow ::1", "for port 4242:udp"),
    ("--listen 443 --port 4242,4433 --allow ::1", "for port 4433"),
    ("--allow any 10.0.0.1", "end the rules with --"),
    ("--alow any", "end the rules|unrecognized"),
]


@pytest.mark.parametrize(("words", "cause"), BAD)
def test_bad_input_gets_one_line_and_no_program(lab, words, cause):
    said = lab.fails("run", "--listen", PORT, *words.split(), "--", "echo", "started")
    assert any(part in said for part in cause.split("|"))


def test_unit_that_has_started_before_is_not_stopped_by_rules_for_another_port(lab, last_release):
    words, unit = ("run", "--listen", PORT, "--port", f"{PORT},80", "--allow", "::1", "--", "true"), in_service(lab)
    assert "for port 80" in lab.fails(*words, before=unit)
    lab.ok(*words, before=unit, env={"PYTHONPATH": str(last_release)})
    lab.serve(*words[3:-2], before=unit)
    assert served("::1") and dropped("127.0.0.3") and "for port 80" in lab.status()["problems"][0]


def test_wrong_program_and_busy_port_are_named(lab):
    assert "no such program" in lab.fails("run", "--listen", PORT, "--allow", "any", "--", "nosuchprogram")
    assert "not executable" in lab.fails("run", "--listen", PORT, "--allow", "any", "--", lab.write("text", ""))
    with socket.create_server(("127.0.0.1", PORT)):
        assert "in use" in lab.fails("run", "--listen", PORT, "--allow", "any", "--", "echo", "started")


def test_host_bits_are_masked_with_a_warning(lab):
    service = lab.serve("--allow", "127.0.1.77/24")
    assert served("127.0.1.1") and dropped("127.0.2.1")
    assert "read as 127.0.1.0/24" in service.said()


def hiding(*folders):
    return [
        "unshare",
        "-m",
        "sh",
        "-ec",
        "".join(f"mount -t tmpfs -o mode=755 x {f};" for f in folders) + 'exec "$@"',
        "sh",
    ]


def test_warm_cache_needs_no_compiler_and_missing_bcc_is_named(lab):
    words, bcc = (
        ("run", "--listen", PORT, "--allow", "any", "--", "echo", "started"),
        "/usr/lib/python3/dist-packages/bcc",
    )
    lab.ok(*words)
    assert lab.ok(*words, before=hiding(bcc)) == "started\n"
    assert "apt install python3-bpfcc" in lab.fails(*words, before=hiding(bcc, "/var/cache/alfwrapper"))


@pytest.mark.parametrize("spoil", ["chown nobody", "chmod o+w", "truncate -s 500"])
def test_cache_entry_that_is_foreign_or_damaged_is_not_used(lab, spoil):
    words = ("run", "--listen", PORT, "--allow", "any", "--", "echo", "started")
    lab.ok(*words)
    use_a_copy(lab)
    subprocess.run([*spoil.split(), *(entry.path for entry in os.scandir("/var/cache/alfwrapper"))], check=True)
    assert "python3-bpfcc" in lab.fails(*words, before=hiding("/usr/lib/python3/dist-packages/bcc"))
    assert lab.ok(*words) == "started\n"


def test_program_starts_while_sigchld_is_ignored_and_inherits_that(lab):
    ignoring = [*hiding("/var/cache/alfwrapper"), "env", "--ignore-signal=CHLD"]
    words = ("run", "--listen", PORT, "--interface", "lo", "--", "grep", "SigIgn", "/proc/self/status")
    assert int(lab.ok(*words, before=ignoring).split()[1], 16) >> signal.SIGCHLD - 1 & 1


def start_together(lab, *words, **how):
    script = "echo started; exec sleep 99"
    starts = [
        lab.spawn("run", "--listen", PORT + n, *words, "--allow", "::1", "--", "sh", "-c", script, **how)
        for n in range(8)
    ]
    return [start.stdout.readline() for start in starts].count("started\n")


def test_parallel_starts_get_different_names(lab):
    assert start_together(lab) == 8
    assert len({each["name"] for each in json.loads(lab.ok("status", "--json"))["filters"]}) == 8


def test_only_one_parallel_start_gets_a_chosen_name(lab):
    assert start_together(lab, "--name", "web") == 1


def test_another_user_cannot_hold_roots_lock(lab):
    lab.serve("--allow", "127.0.0.2")
    holder = lab.popen([*as_user(NOBODY), "flock", "/run/alfwrapper/filters.lock", "true"], stderr=subprocess.PIPE)
    assert "Permission denied" in holder.communicate()[1]
    assert served("127.0.0.2") and dropped("127.0.0.3")


@pytest.mark.parametrize("offset", [86400, -60])
def test_timed_entries_and_the_keeper_are_right_in_a_time_namespace(lab, offset):
    shifted = {"before": ["unshare", "--time", "--fork", "--kill-child", f"--boottime={offset}"]}
    lab.serve("--interface", "lo")
    lab.ok("deny", "web", "127.0.0.3", "--for", "50s", **shifted)
    assert dropped("127.0.0.3") and served("127.0.0.2")
    for how in ({}, shifted):
        status = lab.status(**how)
        assert 0 < status["live"][0]["seconds_left"] <= 50 and status["keeper_pid"]
