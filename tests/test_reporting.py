"""What `status`, `explain` and `doctor` say of whole services, sections, outgoing rules, trust and sets."""

import json
import socket
import subprocess

import pytest
from lab import PYTHON, connect, dropped, eventually, inside
from test_audit import advice

from alfwrapper.kernel import cgroups

# Listens on TCP ports. For each line of "tcp|udp HOST PORT" that it is given, it says whether it may connect.
PROGRAM = """
import socket, sys
listeners = [socket.create_server(("", int(port))) for port in sys.argv[1:]]
print("ready", flush=True)
for kind, host, port in map(str.split, sys.stdin):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM) as sock:
        print("refused" if sock.connect_ex((host, int(port))) == 1 else "allowed", flush=True)
"""


class Service:
    """A program that binds its own ports, in a filtered cgroup."""

    def __init__(self, lab, rules, *ports, **how):
        self.cgroup = lab.cgroup()
        lab.ok("attach", "--cgroup", self.cgroup, "--name", "web", "--rules", lab.write("rules", rules))
        command = [*inside(self.cgroup), PYTHON, "-c", PROGRAM, *ports]
        self.process = lab.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=1, **how)
        assert self.process.stdout.readline() == "ready\n"

    def tries(self, *destinations):
        self.process.stdin.write("".join(f"{each}\n" for each in destinations))
        return [self.process.stdout.readline().strip() for _ in destinations]


def explain(lab, *words):
    done = lab.run("explain", *words)
    assert done.returncode == (0 if done.stdout.startswith("pass") else 1), done.stderr
    return done.stdout.strip()


def test_status_and_audit_show_a_cgroup_with_its_sections(lab, etc):
    service = Service(lab, "[X-Alfwrapper 80]\nAllow=::1\n[X-Alfwrapper 81:tcp]\nAllow=::1\nDryRun=yes", 80, 81, 82)
    assert dropped("127.0.0.2", 80) and connect("127.0.0.2", 81).close() is connect("127.0.0.2", 82).close()
    report = lab.status()
    assert (report["type"], report["cgroup"], report["problems"]) == ("cgroup", str(service.cgroup), [])
    assert sorted(report["addresses"]) == [f"tcp:0.0.0.0:{port}" for port in (80, 81, 82)]
    assert report["sections"] == [{"ports": "80", "dry_run": False}, {"ports": "81:tcp", "dry_run": True}]
    assert report["unfiltered"] == ["tcp:0.0.0.0:82"] and report["outgoing"] is None
    text = lab.ok("status")
    assert all(part in text for part in (f"cgroup   {service.cgroup}", "[80] Allow=::1", "are for tcp:0.0.0.0:82"))
    listeners = json.loads(lab.run("audit", "--json").stdout)["listeners"]
    assert [each["state"] for each in listeners] == ["filtered", "dry run", "open"]


def test_knock_socket_of_a_cgroup_is_not_open(lab, etc):
    Service(lab, f"[X-Alfwrapper 22:tcp]\nKnockKeyFile={lab.key()}", 22)
    eventually(lambda: "udp:" in lab.run("audit").stdout)
    assert "(hears signed knocks)" in lab.ok("audit") and lab.status()["problems"] == []


def test_socket_from_outside_a_filtered_cgroup_is_a_problem(lab):
    with socket.create_server(("", 90)) as foreign:
        Service(lab, "Allow=::1", pass_fds=[foreign.fileno()])
    connect("127.0.0.2", 90).close()
    [problem] = lab.status()["problems"]
    assert "tcp:0.0.0.0:90" in problem and "created outside" in problem
    lab.ok(*advice(problem), "--allow", "::1")
    assert dropped("127.0.0.2", 90) and lab.status()["problems"] == []


def test_dry_run_gives_lines_that_allow_exactly_what_would_be_refused(lab):
    rules = "ConnectAllow=127.0.0.1 port 53\nConnectDeny=127.0.9.0/24\n"
    service = Service(lab, f"{rules}DryRun=yes")
    wanted = ["tcp 127.0.0.5 5432", "tcp 127.0.0.6 5432", "tcp ::1 443", "udp ::1 443", "udp 127.0.0.7 123"]
    assert set(service.tries(*wanted, "udp 127.0.0.1 53", "udp 127.0.0.8 0", "tcp 127.0.9.1 80")) == {"allowed"}
    report = lab.status()
    lines = ["ConnectAllow=::1 port 443", "ConnectAllow=127.0.0.5 127.0.0.6 port 5432:tcp"]
    lines += ["ConnectAllow=127.0.0.7 port 123:udp"]
    assert report["suggested_rules"] == lines and len(report["refused_destinations"]) == 6
    assert {"address": "::1", "port": 443, "protocol": "udp", "count": 1, "rule": None} in report[
        "refused_destinations"
    ]
    text, metrics = lab.ok("status"), lab.ok("status", "--prometheus")
    assert "127.0.9.1 port 80:tcp by " in text
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    assert f'alfwrapper_outgoing_refused_total{{name="web",unit=""}} {report["outgoing"]["refused"]}\n' in metrics
    lab.write("rules", rules + "\n".join(line for line in text.splitlines() if line.strip().startswith("Connect")))
    lab.ok("reload", "web")
    assert lab.status()["suggested_rules"] == [] and set(service.tries(*wanted)) == {"allowed"}
    assert set(service.tries("tcp 127.0.0.5 443", "tcp 127.0.0.7 123", "tcp 127.0.9.1 80")) == {"refused"}


@pytest.mark.parametrize(
    ("rules", "gained"),
    [
        ("ConnectDeny=127.0.9.0/24", []),
        ("ConnectDeny=any port 25", []),
        ("ConnectDeny=any\nConnectDeny=127.0.9.0/24", ["tcp 127.0.0.5 25", "tcp 127.0.0.5 80"]),
        ("ConnectDeny=any\nConnectDeny=any port 25", ["tcp 127.0.0.5 80", "tcp 127.0.9.1 80"]),
        ("ConnectDeny=any port 20-30:tcp\nConnectDeny=any", ["tcp 127.0.0.5 80", "tcp 127.0.9.1 80"]),
        ("ConnectAllow=::1\nConnectDeny=any port 25\nConnectDeny=127.0.9.1", ["tcp 127.0.0.5 80"]),
    ],
)
def test_following_a_dry_runs_suggestions_changes_only_what_was_tried_and_is_not_blocked(lab, rules, gained):
    tried = ["tcp 127.0.0.5 25", "tcp 127.0.0.5 80", "tcp 127.0.9.1 80"]
    asked = [*tried, "udp 127.0.0.5 80", "tcp 127.0.0.6 80", "tcp 127.0.0.5 81", "tcp ::1 80"]
    service = Service(lab, f"{rules}\nDryRun=yes")
    service.tries(*tried)
    suggested, verdicts = lab.status()["suggested_rules"], []
    for lines in ([rules], [rules, *suggested]):
        lab.write("rules", "\n".join(lines))
        lab.ok("reload", "web")
        verdicts.append(service.tries(*asked))
    changed = {each: after for each, before, after in zip(asked, *verdicts) if before != after}
    assert changed == dict.fromkeys(gained, "allowed")


def test_reload_gives_a_cgroup_new_kinds_of_rules_also_in_parallel(lab):
    service = Service(lab, "Allow=::1", 80)
    lab.write("rules", "Allow=127.0.0.2\nConnectAllow=127.0.0.1")
    assert [each.wait() for each in [lab.spawn("reload", "web") for _ in range(3)]] == [0, 0, 0]
    assert service.tries("udp 127.0.0.1 9", "udp 127.0.0.2 9") == ["allowed", "refused"]
    assert dropped("127.0.0.3", 80) and connect("127.0.0.2", 80).close() is None
    assert len(json.loads(lab.ok("status", "--json"))["filters"]) == 1


def test_reload_refuses_outgoing_rules_that_nothing_would_enforce(lab):
    process = lab.popen([PYTHON, "-c", PROGRAM, 80], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    lab.ok("attach", "--pid", process.pid, "--port", 80, "--name", "web", "--rules", lab.write("rules", "Allow=::1"))
    lab.write("rules", "Allow=::1\nConnectDeny=any")
    assert "ConnectDeny=any: web filters only sockets" in lab.fails("reload", "web", "--force")


def test_explain_knows_sections_trust_sets_and_the_direction(lab, etc):
    etc("alfwrapper/sets/office.set", "[Set]\nFile=office.txt\n")
    members = etc("alfwrapper/sets/office.txt", "127.0.1.0/24\n127.0.2.0/24\n")
    rules = (
        "[X-Alfwrapper]\nConnectAllow=@office port 5432:tcp\n"
        "[X-Alfwrapper 80]\nAllow=@office\nTrust=127.0.0.9\nDeny=127.0.0.9\n"
    )
    etc("systemd/system/web.service", f"[Service]\nExecStartPre=+alfwrapper attach --unit %n\n{rules}")
    etc("systemd/system/web.socket", "[Socket]\nListenStream=80\nExecStartPost=+alfwrapper attach --unit web.service")
    Service(lab, rules, 80)
    entry = f"{members}:2: 127.0.2.0/24"
    for source in (("--unit", "web.service"), ("--unit", "web.socket"), ("--rules", "rules"), ("--name", "web")):
        for question, expected in {
            "127.0.2.7 --port 80": ("pass", entry, "@office", "section for 80"),
            "127.0.0.9 --port 80": ("pass", "Trust=127.0.0.9"),
            "127.0.0.8 --port 80": ("drop", "only what is allowed"),
            "127.0.0.8 --port 81": ("pass", "no incoming rules"),
            "127.0.2.7 --port 5432 --outgoing": ("pass", entry, "@office"),
            "127.0.2.7 --port 5432:udp --outgoing": ("refuse", "only what ConnectAllow="),
        }.items():
            answer = explain(lab, *question.split(), *source)
            assert answer.startswith(expected[0]) and all(part in answer for part in expected), answer
        assert "sections for 80); add --port" in lab.run("explain", "127.0.2.7", *source).stderr
    assert "add --port" in lab.fails("explain", "::1", "--outgoing", "--name", "web")
    members.write_text("127.0.3.0/24\n127.0.4.0/24\n127.0.2.0/23\n")
    answer = explain(lab, "127.0.2.7", "--port", 80, "--name", "web")
    assert "@office" in answer and "office.txt" not in answer


def test_doctor_reports_cgroup_v2_missing_or_read_only(lab):
    def states(change):
        script = f'{change} {cgroups.mount_point()}; exec "$@"'
        rows = lab.ok("doctor", before=["unshare", "--mount", "sh", "-ec", script, "sh"]).splitlines()
        return [row.split()[0] for row in rows if "cgroup v2" in row]

    assert states(":") == ["ok", "ok"]
    assert states("mount -o remount,bind,ro") == ["ok", "lacks"]
    assert states("umount --lazy") == ["lacks", "lacks"]
