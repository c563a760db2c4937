"""Log=, as the journal's socket hears it. tests/guest/test_guest_drops.py reads it back with journalctl."""

import os
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from lab import NOBODY, PORT, PYTHON, client, dropped, eventually, served, tap
from machine_lab import OTHER4, V6, MachineLab
from test_containers import Rig
from test_machine import tunnel
from test_rejecting import bind, refused, whole_service
from test_without_root import ALICE, Broker

from alfwrapper.enforce import running
from alfwrapper.enforce.keeper import record
from alfwrapper.systemd.journal import SOCKET


@pytest.fixture
def journal(lab):
    """The entries so far."""
    entries, path = [], Path(SOCKET)

    def listen():
        while data := sock.recv(1 << 16):
            pairs = [line.split("=", 1) for line in data.decode().splitlines()]
            entries.append({key.removeprefix("ALFWRAPPER_"): value for key, value in pairs})

    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(SOCKET)
        path.chmod(0o666)
        (thread := threading.Thread(target=listen)).start()
        yield entries
        sock.shutdown(socket.SHUT_RD)
        thread.join()
    path.unlink()
    with suppress(OSError):
        path.parent.rmdir()
        path.parent.parent.rmdir()


def entry_for(journal, source):
    (entry,) = eventually(lambda: [each for each in journal if each.get("SOURCE") == source])
    return entry


def logger(name="web"):
    return record.logger_pid(running.find(name).loaded)


def has_ended(pid):
    with suppress(FileNotFoundError):
        return " Z " in Path(f"/proc/{pid}/stat").read_text()
    return True


@pytest.mark.parametrize("target", ["socket", "cgroup"])
def test_drop_is_logged_with_its_source_port_protocol_and_rule(lab, journal, target):
    rules = lab.write("rules", "Allow=127.0.0.0/24\nDeny=127.0.0.3\nLog=yes")
    service = lab.serve("--rules", rules) if target == "socket" else bind(lab, whole_service(lab, "--rules", rules))
    lab.ok("deny", "web", "127.0.0.4", "--no-keep")
    assert served("127.0.0.2") and dropped("127.0.0.3") and dropped("127.0.0.4") and dropped("::1", udp=True)
    assert entry_for(journal, "127.0.0.3") == {
        "MESSAGE": f"web: from 127.0.0.3 on lo: drop denied to port {PORT}:tcp by {rules}:2: Deny=127.0.0.3",
        "PRIORITY": "6", "SYSLOG_IDENTIFIER": "alfwrapper", "NAME": "web", "ACTION": "drop", "REASON": "denied",
        "DRY_RUN": "0", "SOURCE": "127.0.0.3", "INTERFACE": "lo", "PORT": str(PORT), "PROTOCOL": "tcp",
        "RULE": f"{rules}:2: Deny=127.0.0.3", "COUNT": "1",
    }  # fmt: skip
    assert entry_for(journal, "127.0.0.4")["RULE"] == "the live deny of 127.0.0.4"
    assert entry_for(journal, "::1")["MESSAGE"].endswith(f"to port {PORT}:udp because no rule allows it")
    assert len(journal) == 3 and lab.status()["problems"] == []
    status = Path(f"/proc/{(pid := logger())}/status").read_text()
    assert f"Uid:\t{NOBODY}" in status and "CapPrm:\t0000000000000000" in status
    service.stop() if target == "socket" else lab.ok("detach", "web")
    eventually(lambda: has_ended(pid))


@pytest.mark.parametrize("release", ["this", "last"])
def test_reload_turns_it_on_and_off_without_a_restart_and_names_the_new_rules(lab, journal, last_release, release):
    rules = lab.write("rules", "Deny=127.0.1.0/24")
    lab.serve("--rules", rules, env={"PYTHONPATH": str(last_release)} if release == "last" else {})
    loggers = []
    for number, line in enumerate(["Deny=127.0.1.0/24", "Deny=127.0.1.0/25"], 1):
        lab.write("rules", f"{line}\nLog=yes")
        lab.ok("reload", "web")
        tap(f"127.0.1.{number}")
        assert entry_for(journal, f"127.0.1.{number}")["RULE"] == f"{rules}:1: {line}"
        loggers.append(logger())
    eventually(lambda: has_ended(loggers[0]))  # One that sleeps through two changes may repeat a line.
    lab.write("rules", "Deny=127.0.1.0/24\nLog=no")
    lab.ok("reload", "web")
    assert dropped("127.0.1.3")
    eventually(lambda: all(map(has_ended, loggers)))
    assert len(journal) == 2 and lab.status()["problems"] == []


def test_through_the_broker_drops_are_logged_but_cannot_be_rejected(lab, journal):
    Broker(lab)
    lab.serve("--rules", rules := lab.write("rules", "Allow=127.0.0.2\nLog=yes"), user=ALICE)
    assert served("127.0.0.2") and dropped("127.0.0.3") and entry_for(journal, "127.0.0.3")["PORT"] == str(PORT)
    lab.write("rules", "Allow=127.0.0.2\nDeny=127.0.0.4\nLog=yes")
    lab.ok("reload", "web", user=ALICE)
    assert dropped("127.0.0.4") and entry_for(journal, "127.0.0.4")["RULE"] == f"{rules}:2: Deny=127.0.0.4"
    assert "--reject: " in lab.fails("run", "--listen", 2001, "--allow=::1", "--reject", "--", "true", user=ALICE)


def test_dead_logger_is_a_problem_that_reload_ends(lab, journal):
    lab.serve("--allow", "::1", "--log")
    os.kill(logger(), signal.SIGKILL)
    assert "logger is gone" in eventually(lambda: lab.status()["problems"])[0]
    lab.ok("reload", "web")
    tap("127.0.0.3")
    assert entry_for(journal, "127.0.0.3") and lab.status()["problems"] == []


def test_scan_and_crowd_are_cut_short_and_hide_no_other_client(lab, journal):
    ports = range(5000, 5030)
    service = lab.start(
        "run", *(f"--listen=udp:{port}" for port in ports), "--name", "web", "--allow=::1", "--log", "--"
    )
    with client("127.0.0.3", udp=True) as scanner:
        for port in (*ports, *ports[:5]):
            scanner.sendto(b"", ("127.0.0.1", port))
    for number in range(100):
        tap(f"127.0.1.{number}", ports[-1], udp=True)
    tap("127.0.0.4", ports[0], udp=True)
    entry_for(journal, "127.0.0.4")
    assert len(journal) == 5 + 20 + 1
    for number in range(100):
        tap(f"127.0.2.{number}", ports[number % 20], udp=True)
    service.stop()
    eventually(lambda: journal[-1]["ACTION"] == "left_out")
    assert len(journal) == 60 + 1 and journal[-1]["COUNT"] == str(30 + 100 + 1 + 100 - 60)


def test_sections_dry_runs_and_outgoing_rules(lab, journal):
    sections = "[X-Alfwrapper 81]\nAllow=::1\nLog=no\n[X-Alfwrapper 82]\nAllow=::1\nDryRun=yes"
    rules = lab.write("odd\nFIELD=1", f"[X-Alfwrapper]\nLog=yes\nConnectDeny=127.0.0.9\n{sections}")
    path = whole_service(lab, "--rules", rules)
    for port in (81, 82):
        bind(lab, path, port=port)
    assert dropped("127.0.0.3", 81) and served("127.0.0.4", 82)
    lab.popen(["bash", "-c", f"echo $$ >{path}/cgroup.procs; : >/dev/udp/127.0.0.9/53"], stderr=-3).wait()
    eventually(lambda: len(journal) == 2)
    assert journal[0]["MESSAGE"].startswith("web: from 127.0.0.4 on lo: would drop unlisted to port 82:tcp")
    rule = f"{lab.folder}/odd\\nFIELD=1:3: ConnectDeny=127.0.0.9"
    assert journal[1]["MESSAGE"] == f"web: to 127.0.0.9: refuse outgoing to port 53:udp by {rule}"
    assert "FIELD" not in journal[1]


def test_xdp_logs_until_it_is_detached(lab, journal):
    other = lab.neighbour()
    lab.ok("xdp", "attach", "veth0", "--name", "web", "--deny-port", "23", "--log", "--mode", "generic")
    with other.entered(), client("10.1.0.3", udp=True) as sock:
        sock.sendto(b"", ("10.1.0.1", 23))
    assert entry_for(journal, "10.1.0.3")["MESSAGE"].endswith("on veth0: drop port to port 23:udp by --deny-port 23")
    pid = logger()
    lab.ok("xdp", "detach", "veth0")
    eventually(lambda: has_ended(pid))


def test_without_a_journal_it_is_an_error_that_changes_nothing(lab):
    lab.serve("--rules", lab.write("rules", "Allow=127.0.0.2"))
    lab.write("rules", "Allow=127.0.0.3\nLog=yes")
    assert "rules:2: Log=yes: the journal cannot be reached" in lab.fails("reload", "web")
    assert served("127.0.0.2") and dropped("127.0.0.3")


def start_unit(lab, unit):
    """As its hook would. Returns its cgroup."""
    script = (
        "import sys; from alfwrapper.control.new_rules import *; from alfwrapper.enforce.targets.cgroup import *\n"
        "from alfwrapper.systemd.origin import Origin; origin = Origin([('Allow', '127.0.0.2'), ('Log', 'yes')])\n"
        "set_rules(Job(origin.read(), origin, sys.argv[2]), [Cgroup(sys.argv[1], Name('web'))], Caution.STARTING)"
    )
    path = lab.cgroup()
    assert lab.popen([PYTHON, "-c", script, path, unit]).wait() == 0
    return path


def test_unit_starts_filtered_without_a_journal_and_says_so(lab):
    bind(lab, start_unit(lab, "web.service"))
    assert served("127.0.0.2") and dropped("127.0.0.3") and "logger is gone" in lab.status()["problems"][0]


def test_container_logs_and_refuses_on_both_ways_in(lab, etc, journal):
    rig = Rig(lab)
    rig.put(labels={"alfwrapper.80.allow": "10.1.0.2 fd01::2", "alfwrapper.log": "yes", "alfwrapper.reject": "yes"})
    with rig.far.entered():
        assert served("10.1.0.2", 80, to="10.2.0.2") and served("fd01::2", 8080, to="fd01::1")
        assert refused("10.1.0.3", 80, to="10.2.0.2") and refused("fd01::3", 8080, to="fd01::1")
    assert [entry_for(journal, source)["MESSAGE"] for source in ("10.1.0.3", "fd01::3")] == [
        "container:wiki: from 10.1.0.3: drop unlisted to port 80:tcp because no rule allows it",
        "container:wiki: from fd01::3 on veth0: drop unlisted to port 8080:tcp because no rule allows it",
    ]


def test_machine_logs_its_default_its_bans_on_other_filters_ports_and_tunnels(lab, journal):
    machine = MachineLab(lab)
    machine.agent().listen(80, 137)
    machine.agent("web").listen(443)
    machine.close("Log=yes\n[X-Alfwrapper 137]\nLog=no\n[X-Alfwrapper 81]\nAllow=any")
    machine.ok("attach", "--cgroup", machine.root / "web", "--allow", "any")
    machine.ok("deny", "machine", OTHER4[0], "--no-keep")
    assert machine.reaches(443) and not machine.reaches(137)
    assert not machine.reaches(80, V6) and not machine.reaches(443, OTHER4, udp=True)
    assert not machine.reaches(80, tunnel(machine, 7, 4789))
    eventually(lambda: len(journal) >= 3)
    assert [each["MESSAGE"] for each in journal] == [
        "machine: from fd01::2 on veth0: drop unlisted to port 80:tcp because no rule allows it",
        "machine: from 10.1.0.3 on veth0: drop denied to port 443:udp by the live deny of 10.1.0.3",
        "machine: from 10.1.0.2 on veth0: drop unlisted to port 4789:udp because no rule allows it",
    ]
    pid = logger("machine")
    machine.ok("detach", "machine")
    eventually(lambda: has_ended(pid))
