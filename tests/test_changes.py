"""Every change takes one path: it is whole or absent, however many run at once and wherever one is stopped."""

import json
import random
import signal
import socket
import subprocess
from collections import Counter

import pytest
from forking_lab import forkable
from lab import PORT, PYTHON, as_user, dropped, inside, ip, passing, served, sh
from own_ports import Program
from test_without_root import ALICE, Broker

from alfwrapper.addresses.prefixes import parse_address
from alfwrapper.bpf import stock
from alfwrapper.enforce import live, running
from alfwrapper.kernel import bpf

SERVER, INNOCENT, OTHER_PORT = "10.1.0.1", "10.1.0.2", 5000
VERSIONS = range(10, 16)  # The rules of version N deny 10.1.0.N.
BANS = range(100, 220)
KINDS = ("Rate=9999/s", "Interface=veth0", "MAC=02:00:00:00:01:02", "ConnectDeny=192.0.2.1", "TrustInterface=lo")
# Runs alfwrapper, which signals itself just before its Nth call that changes something in the kernel or the broker.
STOPPED_AT = """
import os, signal, socket, sys
from alfwrapper import cli
from alfwrapper.kernel import bpf, links
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell makes its background jobs ignore it.
left, number = map(int, sys.argv[1:3])
os.register_at_fork(after_in_child=lambda: globals().update(left=-1))
def counted(call, counts=lambda *_: True):
    def counting(*arguments):
        global left
        left -= counts(*arguments)
        if left == 0:
            left = -1
            os.kill(os.getpid(), number)
        return call(*arguments)
    return counting
bpf.syscall = counted(bpf.syscall, lambda _, command, *rest: command in (2, 3, 5, 8, 9))
links._set_xdp, socket.send_fds = counted(links._set_xdp), counted(socket.send_fds)
sys.argv = sys.argv[5:]
sys.exit(cli.main())
"""
IN_A_SERVICE = """
import sys
from alfwrapper import cli
from alfwrapper.systemd import own_unit
own_unit.name = lambda: "web.service"
sys.argv = sys.argv[3:]
sys.exit(cli.main())
"""
FROM_A_UNIT = """
import sys
from alfwrapper.control.apply import Caution
from alfwrapper.control.new_rules import set_rules
from alfwrapper.enforce.targets.base import Job, Name
from alfwrapper.enforce.targets.cgroup import Cgroup
from alfwrapper.systemd.origin import Origin
origin = Origin([], unit=sys.argv[1])
set_rules(Job(origin.read(), origin, "web.service"), [Cgroup(sys.argv[2], Name("web"))], Caution.TYPED, remember=False)
"""


def stopped_at(count, number=signal.SIGKILL):
    return [*forkable(STOPPED_AT), count, int(number)]


def host(number):
    return f"10.1.0.{number}"


class Scene:
    """A filter called `web` on one kind of target, and clients on another host."""

    def __init__(self, lab, target):
        self.lab, self.target, self.ports, self.how = lab, target, [PORT], {}
        self.neighbour, self.cgroup, self.version = lab.neighbour(), None, VERSIONS[0]
        with self.neighbour.entered():
            ip(*(f"address add {host(number)}/24 dev eth0" for number in (*VERSIONS, *BANS)))
        # A locked filter cannot gain code, so it starts with all kinds. One on a cgroup starts with none.
        self.kinds = {"xdp": (), "socket": KINDS[:3], "service": KINDS[:3]}.get(target, KINDS)
        self.write(self.version, () if "cgroup" in target else self.kinds)
        getattr(self, f"start_{target.replace(' ', '_')}")()

    def start_socket(self):
        self.lab.serve("--rules", "rules")

    def start_xdp(self):
        Program(self.lab).listen(PORT)
        self.lab.ok("xdp", "attach", "veth0", "--name", "web", "--mode", "generic", "--rules", "rules")

    def start_cgroup(self, owner=0):
        self.cgroup = self.lab.cgroup(owner)
        self.program = Program(self.lab, cgroup=self.cgroup).listen(PORT)
        self.lab.ok(*self.attach, **self.how)

    def start_brokered_cgroup(self):
        Broker(self.lab)
        self.how = {"user": ALICE}
        self.start_cgroup(ALICE)

    def start_service(self):
        """A listener from the descriptor store has a filter of its own, beside the one on the service's cgroup."""
        listener = self.lab.enter_context(socket.create_server(("", OTHER_PORT)))
        script = f"""
import os, socket, threading
def serve(listener):
    while True:
        with listener.accept()[0] as connection:
            connection.send(connection.recv(9))
threading.Thread(target=serve, args=[socket.socket(fileno=3)]).start()
own = socket.create_server(("", {PORT}))
print(flush=True)
serve(own)
"""
        prefix, fds = passing([listener])
        words = [PYTHON, "-m", "alfwrapper", "run", "--name", "web", "--rules", "rules", "--", PYTHON, "-c", script]
        command = [*inside(self.lab.cgroup()), *prefix, PYTHON, "-c", IN_A_SERVICE, *words]
        process = self.lab.popen(command, {"LISTEN_FDNAMES": "stored"}, pass_fds=fds, stdout=subprocess.PIPE)
        assert process.stdout.readline() == "\n"
        self.ports.append(OTHER_PORT)

    @property
    def attach(self):
        return "attach", "--cgroup", self.cgroup, "--name", "web", "--rules", "rules"

    def write(self, version, kinds):
        self.lab.write("rules", "\n".join([f"Deny={host(version)}", *kinds]))

    def spawn(self, *words, stop=()):
        """The user is changed before the signals are counted."""
        prefix = [*as_user(ALICE), "env", f"XDG_STATE_HOME={self.lab.folder}/state/{ALICE}"] if self.how else []
        return self.lab.spawn(*words, before=[*prefix, *stop])

    def run(self, *words, stop=()):
        process = self.spawn(*words, stop=stop)
        errors = process.communicate(timeout=120)[1]
        assert process.returncode in ((0, 130, -signal.SIGKILL) if stop else (0,)), errors
        return process.returncode == 0

    def drops(self, source):
        """The same on all of its ports."""
        with self.neighbour.entered():
            (result,) = {dropped(source, port, to=SERVER) for port in self.ports}
        return result

    def programs(self):
        shown = json.loads(sh(f"bpftool --json cgroup show {self.cgroup}").strip() or "[]")
        return Counter(each["attach_type"] for each in shown)

    def version_in_force(self):
        """Packets show it, and the filters must say the same."""
        (version,) = (number for number in VERSIONS if self.drops(host(number)))
        reports = json.loads(self.lab.ok("status", "--json", **self.how))["filters"]
        assert [each["rules"][0] for each in reports] == [f"Deny={host(version)}"] * len(self.ports)
        assert not self.drops(INNOCENT)
        assert not self.cgroup or set(self.programs().values()) == {1}
        return version


@pytest.mark.parametrize("target", ["socket", "cgroup", "brokered cgroup", "xdp", "service"])
def test_random_changes_at_once_with_signals_leave_one_filter_and_every_reported_ban(lab, target):
    scene, chance, unused, banned = Scene(lab, target), random.Random(target), iter(BANS), []
    outcomes = Counter()
    for number in range(10):
        if scene.cgroup and number % 3 == 2:  # A new filter, so that its code has to grow again.
            scene.run("detach", "web")
            scene.write(scene.version, ())
            scene.run(*scene.attach)
            banned.clear()
        possible, commands = {scene.version}, []
        for _ in range(5):
            if chance.random() < 0.5:
                words = ("deny", "web", host(next(unused)), "--tag", "jail", "--for", "1h")
            else:
                possible.add(version := chance.choice(VERSIONS))
                scene.write(version, chance.sample(scene.kinds, chance.randint(0, len(scene.kinds))))
                words = scene.attach if scene.cgroup and chance.random() < 0.5 else ("reload", "web")
                words = (*words, "--force")  # The draw may leave out Interface= or MAC=.
            number = chance.choice([None, signal.SIGINT, signal.SIGKILL])
            calls = chance.randint(1, 12 if scene.cgroup and words[0] != "deny" else 2 * len(scene.ports))
            commands.append((words, scene.spawn(*words, stop=stopped_at(calls, number) if number else ())))
        for words, process in commands:
            errors = process.communicate(timeout=120)[1]
            assert process.returncode in (0, 130, -signal.SIGKILL) and "Traceback" not in errors, errors
            outcomes[process.returncode] += 1
            banned += words[2:3] if words[0] == "deny" and process.returncode == 0 else ()
        if len(scene.ports) > 1:  # Two filters cannot be swapped in one step, so the next command may have to finish.
            scene.run("forget", "web", "192.0.2.1")
        scene.version = scene.version_in_force()
        assert scene.version in possible and all(map(scene.drops, banned))
    assert len(outcomes) == 3, outcomes


@pytest.mark.parametrize(("number", "stride"), [(signal.SIGINT, 3), (signal.SIGKILL, 1)], ids=["SIGINT", "SIGKILL"])
def test_change_that_needs_more_code_on_a_cgroup_can_be_stopped_at_every_step(lab, number, stride):
    """SIGINT waits from the swap to the end, so most steps are alike for it."""
    scene, old, new = Scene(lab, "cgroup"), *VERSIONS[:2]
    for count in range(1, 99, stride):
        scene.run("deny", "web", host(BANS[0]))
        scene.write(new, KINDS)
        is_done = scene.run("reload", "web", stop=stopped_at(count, number))
        assert scene.version_in_force() in ((new,) if is_done else (old, new)) and scene.drops(host(BANS[0]))
        scene.run("reload", "web")
        assert scene.version_in_force() == new and lab.status()["problems"] == []
        assert scene.program.ask("tcp", "192.0.2.1", 1) == "PermissionError"
        if is_done:
            break
        scene.run("detach", "web")
        scene.write(old, ())
        scene.run(*scene.attach)
    assert is_done and count > 10


def test_next_command_finishes_a_reload_or_a_ban_that_reached_only_one_filter_of_a_service(lab):
    scene, torn = Scene(lab, "service"), Counter()
    for count in range(1, 6):
        for verb, source in (("reload", host(VERSIONS[count])), ("deny", host(BANS[count]))):
            scene.write(VERSIONS[count], scene.kinds)
            scene.run(verb, "web", *([source] if verb == "deny" else []), stop=stopped_at(count))
            with scene.neighbour.entered():
                torn[verb] += len({dropped(source, port, to=SERVER) for port in scene.ports}) == 2
            scene.run("forget", "web", "192.0.2.1")
            scene.drops(source)
    assert torn == {"reload": 1, "deny": 1}
    assert scene.version_in_force() == VERSIONS[5] and scene.drops(host(BANS[5]))


@pytest.mark.parametrize("command", [("reload", "web"), ("reload", "--all")], ids=["by name", "all"])
def test_rules_that_one_filter_of_a_service_cannot_take_change_none(lab, command):
    scene = Scene(lab, "service")
    scene.write(VERSIONS[1], [*scene.kinds, "TrustInterface=lo"])
    assert "must be restarted" in lab.fails(*command) and scene.version_in_force() == VERSIONS[0]


def test_detach_names_the_locked_sockets_that_keep_a_services_rules(lab):
    scene = Scene(lab, "service")
    assert f"its rules stay locked on tcp:0.0.0.0:{OTHER_PORT} until" in lab.ok("detach", "web")
    with scene.neighbour.entered():
        assert [port for port in scene.ports if dropped(host(scene.version), port, to=SERVER)] == [OTHER_PORT]


def test_rules_of_a_unit_and_of_a_command_line_never_share_a_cgroup(lab):
    scene = Scene(lab, "cgroup")
    unit = lab.write("web.service", f"[Service]\nExecStart=true\n[X-Alfwrapper]\nDeny={host(VERSIONS[1])}\n")

    def attach_unit():
        return lab.popen([PYTHON, "-c", FROM_A_UNIT, unit, scene.cgroup], stderr=subprocess.PIPE).communicate()[1]

    assert "`alfwrapper detach web`" in attach_unit() and scene.version_in_force() == VERSIONS[0]
    scene.run("detach", "web")
    assert attach_unit() == ""
    for name in ((), ("--name", "web"), ("--force",)):
        refusal = lab.fails("attach", "--cgroup", scene.cgroup, *name, "--rules", "rules")
        assert f"`alfwrapper protect {unit} --add RULES`" in refusal
    assert scene.version_in_force() == VERSIONS[1]


@pytest.mark.parametrize("verb", ["attach", "detach"])
def test_half_attached_filter_is_reported_and_the_next_command_copes(lab, verb):
    scene, seen, programs = Scene(lab, "cgroup"), 0, len(stock.on_cgroup(["outgoing"]))
    scene.write(scene.version, ["ConnectDeny=192.0.2.1"])
    commands = {"attach": scene.attach, "detach": ("detach", "web")}
    for count in range(1, 99):
        scene.run(*commands["attach"])
        if verb == "attach":
            scene.run(*commands["detach"])
        if scene.run(*commands[verb], stop=stopped_at(count)):
            break
        if 0 < len(scene.programs()) < programs:
            seen += 1
            assert "killed halfway" in " ".join(lab.status()["problems"]) and lab.status()["addresses"] == []
            scene.run(*commands[verb])
            assert list(scene.programs().values()) == ([1] * programs if verb == "attach" else [])
            assert scene.drops(host(scene.version)) == (verb == "attach") and not scene.drops(INNOCENT)
    assert seen == programs - 1


@pytest.mark.parametrize("command", ["reload", "attach", "deny", "detach"])
def test_filters_that_the_last_release_left_doubled_become_one_with_all_their_bans(lab, last_release, command):
    scene, old = Scene(lab, "cgroup"), {"PYTHONPATH": str(last_release)}
    scene.run("detach", "web")
    lab.ok(*scene.attach, env=old)
    scene.write(VERSIONS[1], KINDS[:1])
    die = "import os, sys; from alfwrapper import cli; from alfwrapper.bpf.loader import Loader\n"
    die += "Loader.detach_cgroup = lambda *_: os._exit(9); sys.argv = sys.argv[3:]; cli.main()"
    assert lab.run(*scene.attach, env=old, before=[PYTHON, "-c", die]).returncode == 9
    for number, each in enumerate(running.every("web")):
        live.set_stamp(each.loaded, live.UNRECORDED)
        live.put(each.loaded, {parse_address(host(BANS[number])): live.Entry(0, 2**64 - 1)})
    assert set(scene.programs().values()) == {2}
    scene.run(*{"attach": scene.attach, "deny": ("deny", "web", "192.0.2.1")}.get(command, (command, "web")))
    if command == "detach":
        assert not scene.programs()
    else:
        assert scene.version_in_force() == VERSIONS[1] and all(scene.drops(host(number)) for number in BANS[:2])


def test_detached_filter_that_another_process_still_has_open_does_not_count(lab):
    scene = Scene(lab, "cgroup")
    held = list(bpf.Program.every(each["id"] for each in json.loads(sh(f"bpftool -j cgroup show {scene.cgroup}"))))
    scene.run("detach", "web")
    assert len(held) == len(stock.on_cgroup([])) and "no filters" in lab.ok("status")
    scene.run(*scene.attach)
    assert scene.version_in_force() == scene.version


@pytest.mark.parametrize("how", ["--cgroup", "--pid"])
def test_attach_guards_the_ssh_connection_and_a_closed_port(lab, how):
    path, login = lab.cgroup(), {"env": {"SSH_CONNECTION": f"127.0.0.2 1 127.0.0.1 {PORT}"}}
    program = Program(lab, cgroup=path).listen(PORT, kinds=["tcp"])
    attach = ("attach", "--name", "web", how, *([path] if how == "--cgroup" else [program.pid, "--port", PORT]))
    for _ in ("a new filter", "new rules in it"):
        assert "lock out your SSH" in lab.fails(*attach, "--allow", "127.0.0.3", **login) and served("127.0.0.2")
        lab.ok(*attach, "--allow", "127.0.0.2", **login)
    assert "to everyone" in lab.fails(*attach, "--deny", "127.0.0.9") and dropped("127.0.0.3")
    lab.ok(*attach, "--allow", "127.0.0.3", "--force", **login)
    assert dropped("127.0.0.2") and served("127.0.0.3")
    lab.ok(*attach, "--allow", "any")
    assert served("127.0.0.2")


@pytest.mark.parametrize(("count", "fits"), [(255, True), (256, False)])
def test_check_refuses_exactly_the_port_groups_that_cannot_load(lab, count, fits):
    rules = ("--rules", lab.write("rules", "".join(f"ConnectAllow=any port {53 + n}:udp\n" for n in range(count))))
    for words in (("check", *rules), ("attach", "--cgroup", lab.cgroup(), *rules)):
        assert lab.ok(*words) if fits else "rules:256: ConnectAllow=any port 308:udp: the outgoing" in lab.fails(*words)


@pytest.mark.parametrize(("lock", "words"), [("update", ("update", "near")), ("filters", ("deny", "web", "127.0.0.3"))])
def test_command_that_has_to_wait_says_so_and_then_goes_on(lab, etc, lock, words):
    etc("alfwrapper/sets/near.set", "[Set]\nHost=localhost\n")
    lab.serve("--allow", "any")
    holding = ["flock", f"/run/alfwrapper/{lock}.lock", "sh", "-c", "echo; read _"]
    holder = lab.popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    holder.stdout.readline()
    waiter = lab.spawn(*words)
    assert waiter.stderr.readline().startswith("alfwrapper: waiting for another") and waiter.poll() is None
    holder.stdin.close()
    assert waiter.wait(60) == 0
