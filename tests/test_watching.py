"""`watch` as JSON, in both directions, in dry runs, for all filters, and with several watchers."""

import json
import signal
import time

import pytest
from lab import PORT, PYTHON, client, eventually, served, tap
from machine_lab import MachineLab


class Watch:
    def __init__(self, lab, *words, name="web", **how):
        self._path = lab.folder / f"watched-{time.monotonic_ns()}"
        with self._path.open("w") as file:
            self.process = lab.spawn("watch", *filter(None, [name]), *words, stdout=file, **how)
        assert "watching" in self.process.stderr.readline()

    def lines(self, count):
        eventually(lambda: self._path.read_text().count("\n") >= count)
        return self._path.read_text().splitlines()

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0


def test_json_has_one_event_on_each_line(lab):
    lab.serve("--allow", "127.0.0.2", "--knock-source-ports", "7000")
    watch = Watch(lab, "--json")
    assert served("127.0.0.2")
    tap("2001:db8::3", udp=True)
    tap("127.0.0.4", source_port=7000)
    drop, grant = map(json.loads, watch.lines(2))
    assert abs(drop.pop("time") - time.time()) < 600
    assert {key: value for key, value in drop.items() if value is not None} == {
        "version": 1, "name": "web", "action": "drop", "count": 1, "direction": "incoming", "reason": "unlisted",
        "dry_run": False, "source": "2001:db8::3", "interface": "lo", "port": PORT, "protocol": "udp",
    }  # fmt: skip
    assert (grant["action"], grant["source"], grant["by"]) == ("grant", "127.0.0.4", "source ports")


def test_watch_works_with_high_descriptor_numbers(lab):
    lab.serve("--allow", "127.0.0.2")
    crowd = (
        "import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))\n"
        "for fd in range(3, 1100): os.dup2(0, fd)\n"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    watch = Watch(lab, before=[PYTHON, "-c", crowd])
    tap("127.0.0.3", udp=True)
    assert watch.lines(1)[0].split()[1:] == ["127.0.0.3", "lo", "drop", "unlisted", "to", "port", f"{PORT}:udp"]


def test_only_a_section_in_a_dry_run_says_would(lab):
    rules = f"Deny=127.0.0.3 127.0.0.5\n[X-Alfwrapper {PORT}:udp]\nAllow=any 127.0.0.3\nDeny=127.0.0.4\nDryRun=yes\n"
    lab.serve("--rules", lab.write("rules", f"[X-Alfwrapper]\n{rules}"))
    watch = Watch(lab)
    tap("127.0.0.3")
    assert served("127.0.0.4", udp=True) and served("127.0.0.5", udp=True)
    said = [line.split(None, 3)[3] for line in watch.lines(3)]
    plain, section = (f"by {lab.folder}/rules:{rule}" for rule in ("2: Deny=127.0.0.3 127.0.0.5", "5: Deny=127.0.0.4"))
    assert said == [
        f"drop denied to port {PORT}:tcp {plain}",
        f"would drop denied to port {PORT}:udp {section}",
        f"would drop denied to port {PORT}:udp {plain}",
    ]


@pytest.mark.parametrize("dry_run", [False, True])
def test_outgoing_refusals_have_their_direction_in_every_form(lab, dry_run):
    path = lab.cgroup()
    lab.ok(
        "attach", "--cgroup", path, "--name", "web", "--connect-allow", "127.0.0.2", *(["--dry-run"] if dry_run else [])
    )

    def watched(*form):
        watch = Watch(lab, *form)
        send = "import socket\nfor n in '23': socket.socket(type=socket.SOCK_DGRAM).connect_ex(('127.0.0.' + n, 53))"
        assert lab.popen(["sh", "-c", f'echo $$ >{path}/cgroup.procs; exec {PYTHON} -c "{send}"']).wait() == 0
        (line,) = eventually(lambda: {" ".join(line.split()) for line in watch.lines(1) if "127.0.0." in line})
        watch.stop()
        return line

    assert watched().endswith(f" 127.0.0.3 - {'would ' if dry_run else ''}refuse outgoing to port 53:udp")
    assert watched("--top") == f"to 127.0.0.3 1 refused outgoing to port 53:udp{' (dry run)' if dry_run else ''}"
    wanted = {"direction": "outgoing", "source": None, "destination": "127.0.0.3", "port": 53, "protocol": "udp"}
    assert json.loads(watched("--json")).items() >= {**wanted, "dry_run": dry_run, "by": None}.items()


def test_watch_follows_a_reload_that_replaces_a_cgroups_filter(lab):
    path = lab.cgroup()
    lab.ok("attach", "--cgroup", path, "--name", "web", "--rules", lab.write("rules", "Deny=127.0.0.3"))
    watch = Watch(lab)
    lab.write("rules", "ConnectDeny=127.0.0.3")
    lab.ok("reload", "web")
    send = "import socket, time\nfor _ in range(300): socket.socket().connect_ex(('127.0.0.3', 1)); time.sleep(0.05)"
    lab.popen(["sh", "-c", f'echo $$ >{path}/cgroup.procs; exec {PYTHON} -c "{send}"'])
    assert watch.lines(1)[0].endswith(f"refuse outgoing to port 1:tcp by {lab.folder}/rules:1: ConnectDeny=127.0.0.3")


def test_each_of_several_watchers_gets_every_event_also_after_another_has_left(lab):
    lab.serve("--allow", "127.0.0.2")
    first, *others = (Watch(lab, "--json") for _ in range(3))
    sources = [f"127.0.1.{number}" for number in range(1, 201)]
    for source in sources[:100]:
        tap(source, udp=True)
    assert [json.loads(line)["source"] for line in first.lines(100)] == sources[:100]
    first.stop()
    for source in sources[100:]:
        tap(source, udp=True)
    for watch in others:
        assert [json.loads(line)["source"] for line in watch.lines(200)] == sources


def test_stopped_watcher_holds_up_no_other_and_counts_what_it_missed(lab):
    lab.serve("--allow", "127.0.0.2")
    slow, quick = Watch(lab, "--json"), Watch(lab, "--json")
    slow.process.send_signal(signal.SIGSTOP)

    def counts(watch):
        records = [json.loads(line) for line in watch.lines(1) if line.endswith("}")]
        assert {each["source"] for each in records} <= {"127.0.0.3", None}
        return [sum(each["count"] for each in records if each["action"] == action) for action in ("drop", "left_out")]

    sent = 0
    with client("127.0.0.3", udp=True) as sock:
        while not sent or counts(quick)[0] < 1200:  # More than the ring holds.
            for _ in range(300):
                sock.sendto(b"", ("127.0.0.1", PORT))
            sent += 300
            eventually(lambda: sum(counts(quick)) == sent)  # noqa: B023
    slow.process.send_signal(signal.SIGCONT)
    eventually(lambda: sum(counts(slow)) == sent)
    assert 0 < counts(slow)[0] < counts(quick)[0]


def test_without_a_name_all_filters_are_watched_and_later_ones_too(lab):
    first = lab.serve("--deny", "127.0.0.3")
    watch = Watch(lab, name=None)
    tap("127.0.0.3")
    assert (
        watch.lines(1)[0].split(None, 1)[1].split()
        == f"web 127.0.0.3 lo drop denied to port {PORT}:tcp by --deny 127.0.0.3".split()
    )
    first.stop()
    lab.serve("--allow", "::1", name="mail", port=25)
    eventually(lambda: tap("127.0.0.4", 25, udp=True) or len(watch.lines(1)) > 1)
    assert watch.lines(2)[1].split()[1:] == ["mail", "127.0.0.4", "lo", "drop", "unlisted", "to", "port", "25:udp"]


def test_watching_all_filters_tells_the_machines_drops_from_a_services(lab):
    machine = MachineLab(lab)
    machine.agent().listen(80)
    machine.agent("web").listen(443)
    machine.close()
    machine.ok("attach", "--cgroup", machine.root / "web", "--allow", "10.1.0.3")
    watch = Watch(lab, name=None)
    assert not machine.reaches(80, udp=True) and not machine.reaches(443, udp=True)
    assert [" ".join(line.split()[1:]) for line in watch.lines(2)] == [
        "machine 10.1.0.2 veth0 drop unlisted to port 80:udp",
        "web 10.1.0.2 veth0 drop unlisted to port 443:udp",
    ]


def test_top_shows_the_first_ports_of_a_scan_in_one_row(lab):
    lab.start("run", *(f"--listen=udp:{port}" for port in range(81, 86)), "--name", "web", "--allow", "::1", "--")
    watch = Watch(lab, "--top", name=None)
    for port in range(81, 86):
        tap("127.0.0.3", port, udp=True)
    eventually(
        lambda: (
            ["127.0.0.3", "5", "unlisted", "81:udp", "82:udp", "83:udp", "...", "web"] in map(str.split, watch.lines(1))
        )
    )


def test_filter_of_the_last_release_can_be_watched_by_several(lab, last_release):
    lab.serve("--deny", "127.0.0.3", env={"PYTHONPATH": str(last_release)})
    watchers = Watch(lab), Watch(lab, name=None)
    tap("127.0.0.3", udp=True)
    assert all(each.lines(1)[0].endswith("lo      drop denied by --deny 127.0.0.3") for each in watchers)
