"""What `audit` finds, and the problems that `status` reports."""

import ctypes
import json
import os
import re
import shlex
import socket
import struct
import subprocess
from pathlib import Path
from time import monotonic

from lab import NOBODY, PYTHON, connect, dropped, served

from alfwrapper.control.protect.trials import Trial

# Listens on the addresses in its arguments, without alfwrapper.
PROGRAM = """
import socket, sys, time
sockets = []
for word in sys.argv[1:]:
    kind, host, port = word.split(",")
    sockets.append(socket.socket(type=socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM))
    sockets[-1].bind((host, int(port)))
    if kind == "tcp":
        sockets[-1].listen()
print("ready", flush=True)
time.sleep(300)
"""


def program(lab, *addresses):
    process = lab.popen([PYTHON, "-c", PROGRAM, *addresses], stdout=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    return process


def audit(lab):
    done = lab.run("audit", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == (1 if result["findings"] else 0), done.stderr
    return result


def states(lab):
    return {each["address"]: each["state"] for each in audit(lab)["listeners"]}


def advice(text):
    """The arguments of the command that it names last."""
    return shlex.split(text.split("`")[-2].removeprefix("alfwrapper "))


def problems(lab, name="web", **how):
    return lab.status(name, **how)["problems"]


def test_audit_passes_filtered_loopback_knock_and_client_sockets(lab, etc):
    assert lab.ok("audit").startswith("nothing listens")
    lab.start("run", "--listen", 22, "--name", "ssh", "--knock-key", lab.key(), "--")
    assert "without status" in lab.serve("--allow", "127.0.0.2", user=NOBODY).said()
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40000")
    program(lab, "tcp,127.0.0.53,53", "udp,0.0.0.0,0")
    with socket.socket(type=socket.SOCK_DGRAM) as connected:
        connected.bind(("0.0.0.0", 999))
        connected.connect(("127.0.0.1", 9))
        assert states(lab) == {
            **dict.fromkeys(("tcp:[::]:22", "udp:[::]:22", "tcp:[::]:4242", "udp:[::]:4242"), "filtered"),
            "tcp:127.0.0.53:53": "loopback only",
            "udp:0.0.0.0:40000": "ephemeral",
        }
        text = lab.ok("audit")
    assert "(hears signed knocks)" in text and "(without privilege)" in text and text.splitlines()[-1].startswith("ok")
    Path("/proc/sys/net/ipv4/ip_local_reserved_ports").write_text("39000,40000-40001")
    assert states(lab)["udp:0.0.0.0:40000"] == "open"


def test_audit_finds_open_ports_dry_runs_and_ports_without_a_section(lab, etc):
    process = program(lab, "tcp,0.0.0.0,80", "udp,0.0.0.0,53")
    lab.serve("--dry-run", "--allow", "::1")
    lab.serve("--rules", lab.write("rules", "[X-Alfwrapper 81:tcp]\nAllow=::1"), name="half", port=81)
    result = audit(lab)
    assert {each["address"]: each["state"] for each in result["listeners"]} == {
        **dict.fromkeys(("tcp:0.0.0.0:80", "udp:0.0.0.0:53", "udp:[::]:81"), "open"),
        **dict.fromkeys(("tcp:[::]:4242", "udp:[::]:4242"), "dry run"),
        "tcp:[::]:81": "filtered",
    }
    assert served("127.0.0.2", 81, udp=True) and dropped("127.0.0.2", 81)
    assert result["findings"] == 5 and result["listeners"][0]["pid"] == process.pid
    assert lab.run("audit").stdout.endswith("found: 3 open listeners, 2 listeners in a dry run\n")
    assert "sudo" in lab.fails("audit", user=NOBODY)


def test_audit_says_which_filtered_listeners_strangers_reach(lab, etc):
    sections = {81: "Allow=::1", 82: "Deny=127.0.0.3", 83: "Rate=99/s", 84: "Allow=any", 85: "Interface=lo"}
    rules = lab.write("rules", "".join(f"[X-Alfwrapper {port}]\n{rule}\n" for port, rule in sections.items()))
    lab.start("run", *(f"--listen={port}" for port in sections), "--name", "web", "--rules", rules, "--")

    def reached():
        listeners = audit(lab)["listeners"]
        assert {each["state"] for each in listeners} == {"filtered"}
        return [int(each["address"][-2:]) for each in listeners if each["admits_strangers"]]

    assert reached() == [82, 83, 84] and dropped("2001:db8::2", 81) and served("2001:db8::2", 82)
    text = lab.ok("audit")
    assert text.count("(strangers get in)") == 3 and text.endswith("; 3 filtered listeners let strangers in\n")
    lab.ok("allow", "web", "any")
    assert reached() == [81, 82, 83, 84] and served("2001:db8::2", 81)
    assert re.search(r'admits_strangers{address="tcp:\[::]:81".*} 1\n', lab.ok("audit", "--prometheus"))


def test_lock_or_filter_of_a_programs_own_does_not_count(lab, etc):

    accept_all = ctypes.create_string_buffer(struct.pack("=HBBI", 6, 0, 0, 0xFFFF))
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("0.0.0.0", 67))
        sock.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 1, ctypes.addressof(accept_all)))
        sock.setsockopt(socket.SOL_SOCKET, 44, 1)
        assert states(lab) == {"udp:0.0.0.0:67": "open"}


def test_audit_metrics_pass_promtool_and_a_missing_filter_is_a_value(lab, etc):
    hook = "[Socket]\nListenStream=80\nExecStartPost=+alfwrapper attach --unit %n\n"
    etc("systemd/system/good.socket", f"{hook}[X-Alfwrapper]\nAllow=::1\n")
    etc("systemd/system/unhooked.socket", "[Socket]\nListenStream=81\n")
    etc("systemd/system/unhooked.socket.d/rules.conf", "[X-Alfwrapper]\nAllow=::1\n")
    etc("systemd/system/misspelt.socket", f"{hook}[X-AlfWraper]\nAllow=::1\n")
    etc("systemd/system/foreign.service", "[Service]\n# Not for alfwrapper.\nExecStart=/bin/true\nAllow=1\n")
    etc("systemd/system/removed.service.d/alfwrapper.conf", "[X-Alfwrapper]\nAllow=::1\n")
    os.symlink(PYTHON, strange := lab.folder / 'a"\\\n\x1b[2J')
    process = lab.popen([strange, "-c", PROGRAM, "tcp,0.0.0.0,80"], stdout=subprocess.PIPE)
    process.stdout.readline()
    units = {each["unit"]: each for each in audit(lab)["units"]}
    assert {name: each["state"] for name, each in units.items()} == {
        "good.socket": "stopped",
        **dict.fromkeys(("unhooked.socket", "misspelt.socket"), "not in force"),
    }
    assert "nothing attaches" in units["unhooked.socket"]["problem"] and "\x1b" not in lab.run("audit").stdout
    metrics = lab.run("audit", "--prometheus").stdout
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    for line in ("findings 3", 'unit_filtered{unit="good.socket"} 0', 'listeners{state="filtered"} 0'):
        assert f"\nalfwrapper_audit_{line}\n" in metrics


def test_status_names_the_programs_other_open_listeners(lab, etc):
    process = program(lab, "tcp,0.0.0.0,80", "tcp,0.0.0.0,81", "tcp,127.0.0.1,82", "udp,0.0.0.0,0")
    program(lab, "tcp,0.0.0.0,83")
    lab.ok("attach", "--pid", process.pid, "--port", 80, "--name", "web", "--allow", "::1")
    [problem] = problems(lab)
    assert "also listens on tcp:0.0.0.0:81" in problem and audit(lab)["filters"][0]["problems"] == [problem]
    lab.ok(*advice(problem), "--allow", "::1")
    assert problems(lab) == [] and dropped("127.0.0.2", 81) and connect("127.0.0.2", 83).close() is None


def test_advice_for_a_socket_that_shares_a_filtered_port_closes_it(lab, etc):
    def server():
        return lab.enter_context(socket.create_server(("", 80), reuse_port=True))

    server()
    lab.ok("attach", "--pid", os.getpid(), "--port", 80, "--name", "web", "--allow", "127.0.0.3")
    server()
    [problem] = problems(lab)
    assert "another socket shares" in problem
    lab.ok(*advice(problem), "--allow", "127.0.0.3")
    assert audit(lab)["findings"] == 0 and all(dropped("127.0.0.2", 80) for _ in range(8))
    connect("127.0.0.3", 80).close()


def test_socket_that_a_killed_attach_missed_is_not_called_filtered(lab, etc):
    process = program(lab, "tcp,0.0.0.0,80", "tcp,0.0.0.0,81")
    die_after_one = """
import os, sys
from alfwrapper import cli
from alfwrapper.kernel import sockets
lock = sockets.lock
sockets.lock = lambda sock: (lock(sock), os._exit(9))
sys.argv = ["alfwrapper", *sys.argv[4:]]
cli.main()
"""
    words = ("attach", "--pid", process.pid, "--port", 80, "--port", 81, "--name", "web", "--allow", "::1")
    assert lab.run(*words, before=[PYTHON, "-c", die_after_one]).returncode == 9
    assert dropped("127.0.0.2", 80) and socket.create_connection(("127.0.0.1", 81), 5).close() is None
    assert lab.status()["addresses"] == ["tcp:0.0.0.0:80"] and "tcp:0.0.0.0:81 has no filter" in problems(lab)[0]
    assert states(lab) == {"tcp:0.0.0.0:80": "filtered", "tcp:0.0.0.0:81": "open"}
    lab.ok(*words)  # As the problem says.
    assert dropped("127.0.0.2", 81) and set(states(lab).values()) == {"filtered"}


def test_status_reports_each_kind_of_changed_file_until_a_reload(lab, etc):
    unit = "[Socket]\nListenStream=80\n[X-Alfwrapper]\nAllow=@office\n"
    texts = {
        etc("systemd/system/web.socket", unit): f"{unit}Deny=10.0.0.1",
        Path("/etc/systemd/system/web.socket.d/new.conf"): "[X-Alfwrapper]\nDeny=10.0.0.2",
        lab.write("rules", "DenyFile=feed"): "DenyFile=feed\nDeny=10.0.0.3",
        lab.write("feed", "10.0.0.4"): "10.0.0.5",
        etc("alfwrapper/sets/office.set", "[Set]\nFile=office"): "[Set]\nFile=office\nAddress=10.0.0.6",
        etc("alfwrapper/sets/office", "10.0.0.7"): "10.0.0.8",
        lab.key(): lab.key("other").read_text(),
    }
    os.mkdir("/etc/systemd/system/web.socket.d")
    lab.serve("--rules", "/etc/systemd/system/web.socket", "--rules", "rules", "--knock-key", "laptop.key")
    lab.write("feed", "10.0.0.4")
    lab.write("rules", "# A comment.\nDenyFile=feed")
    etc("systemd/system/web.socket", f"[Unit]\nDescription=Web\n{unit}")
    assert problems(lab) == []
    for path, text in texts.items():
        path.write_text(text)
    assert sorted(problem.partition(" has changed")[0] for problem in problems(lab)) == sorted(map(str, texts))
    assert len(audit(lab)["filters"][0]["problems"]) == len(texts)
    lab.ok("reload", "web")
    assert problems(lab) == []
    (lab.folder / "laptop.key").unlink()
    lab.write("rules", "Alow=::1")
    missing, broken = problems(lab)
    assert "laptop.key is missing" in missing and "still in force" in missing and "unknown key Alow=" in broken


def test_status_reports_a_failed_reload_until_one_succeeds(lab):
    lab.serve("--allow-file", lab.write("list", "127.0.0.2"))
    lab.write("list", "<html>")
    said = lab.fails("reload", "web").removeprefix("alfwrapper: ")
    lab.write("list", "127.0.0.2")
    [problem] = problems(lab)
    assert problem.endswith(f"failed: {said}")
    lab.ok("reload", "web")
    assert problems(lab) == []


def test_status_and_audit_show_a_trial_and_a_damaged_record_hides_nothing_else(lab, etc):
    lab.serve("--allow", "::1")
    trial = Trial(
        "1", "a\\x2db.service", ["/etc/systemd/system/a\\x2db.service.d/alfwrapper.conf"], {}, monotonic() + 600
    )
    trial.save()
    lab.callback(os.unlink, record := "/run/alfwrapper/trials/1.json")
    [shown] = json.loads(lab.ok("status", "--json"))["trials"]
    assert shown["unit"] == trial.unit and 0 < shown["seconds_left"] <= 600 and audit(lab)["findings"] == 1
    assert advice(lab.ok("status")) == advice(lab.run("audit").stdout) == ["protect", "--confirm", trial.unit]
    assert "TRIAL" not in lab.ok("status", "web") and "alfwrapper_trial{" in lab.ok("status", "--prometheus")
    Path(record).write_text("{")
    assert lab.status()["name"] == "web" and "damaged" in audit(lab)["unchecked"][0]


def test_root_reads_no_file_that_another_user_names(lab, etc):
    lab.serve("--allow-file", lab.write("list", "127.0.0.2"), user=NOBODY, caps=["bpf"])
    path = lab.write("list", "127.0.0.3")
    os.utime(path, (0, 0))
    assert problems(lab, "nobody/web") == [] and audit(lab)["findings"] == 0
    assert "skipped" in lab.run("reload", "--all").stderr and "another user" in lab.fails("reload", "nobody/web")
    assert path.stat().st_atime == 0 and served("127.0.0.2") and dropped("127.0.0.3")
    assert path.read_text() and path.stat().st_atime != 0
