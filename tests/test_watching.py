"""`watch` as JSON, in both directions, and in dry runs."""

import json
import time

import pytest
from lab import PORT, PYTHON, eventually, served, tap


class Watch:
    def __init__(self, lab, *words, name="web", **how):
        self._path = lab.folder / "watched"
        with self._path.open("w") as file:
            self.process = lab.spawn("watch", name, *words, stdout=file, **how)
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
        "dry_run": False, "source": "2001:db8::3", "interface": "lo",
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
    assert watch.lines(1)[0].split()[1:] == ["127.0.0.3", "lo", "drop", "unlisted"]


def test_only_a_section_in_a_dry_run_says_would(lab):
    rules = f"Deny=127.0.0.3 127.0.0.5\n[X-Alfwrapper {PORT}:udp]\nAllow=any 127.0.0.3\nDeny=127.0.0.4\nDryRun=yes\n"
    lab.serve("--rules", lab.write("rules", f"[X-Alfwrapper]\n{rules}"))
    watch = Watch(lab)
    tap("127.0.0.3")
    assert served("127.0.0.4", udp=True) and served("127.0.0.5", udp=True)
    said = [line.split(None, 3)[3] for line in watch.lines(3)]
    assert said == ["drop denied", "would drop denied", "drop denied (unless its port is in a dry run)"]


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
    assert watch.lines(1)[0].endswith("refuse outgoing to port 1:tcp")
