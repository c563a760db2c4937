"""`protect` on Debian's own sshd, with real logins."""

import pytest
from guest_scene import ALLOWED, DENIED, PORT, SERVER, UNITS

pytestmark = pytest.mark.only_on("debian12")

FRIEND, STRANGER = 10, 11
RULES = f"--allow 192.0.2.{FRIEND}"
STATE = f"""
    find {UNITS} | sort
    systemctl cat ssh.socket ssh.service
    systemctl show --property=ActiveState,UnitFileState ssh.socket ssh.service
"""


@pytest.fixture(scope="module", autouse=True)
def network(shared_scene):
    shared_scene.network()


def assert_only_the_friend_logs_in(scene):
    assert scene.logs_in(FRIEND) and not scene.logs_in(STRANGER)


@pytest.fixture(scope="class")
def before(guest):
    yield guest.run(STATE).stdout.strip()
    guest.run("alfwrapper protect --undo --all; rm -f /etc/friends.txt; systemctl start ssh.service")


@pytest.mark.usefixtures("before")
class TestProtectedSshd:
    """Each test goes on from where the last one ended, since `protect` takes long under emulation."""

    def test_forced_it_locks_out_the_next_login_and_keeps_this_one(self, scene):
        protect = f"sudo alfwrapper protect ssh.socket --force {RULES} --allow 192.0.2.99"
        assert scene.far(STRANGER, f"ssh admin@{SERVER} '{protect} && echo alive'").stdout.endswith("alive\n")
        assert_only_the_friend_logs_in(scene)

    def test_second_protect_replaces_the_rules(self, scene):
        scene.run(
            f"echo 192.0.2.{FRIEND} >/etc/friends.txt; alfwrapper protect ssh.socket --allow-file /etc/friends.txt"
        )
        assert scene.logs_in(FRIEND) and not scene.logs_in(99)

    def test_only_the_allowed_address_logs_in_however_sshd_is_started(self, scene):
        reload = """
            invocation() { systemctl show --value --property=InvocationID ssh.service; }
            before=$(invocation)
            systemctl reload ssh.service
            until [ "$(invocation)" != "$before" ] && systemctl is-active ssh.service; do sleep 0.5; done
        """
        start = "systemctl stop ssh.socket ssh.service; systemctl start ssh.service"
        for script in (start, "systemctl restart ssh.service", reload):
            scene.run(script, timeout=120)
            assert_only_the_friend_logs_in(scene)

    def test_sshd_does_not_start_by_itself_when_the_rules_break(self, scene):
        scene.afterwards(f"echo 192.0.2.{FRIEND} >/etc/friends.txt; systemctl start ssh.service")
        scene.run("systemctl stop ssh.socket ssh.service; rm -r /etc/friends.txt /var/lib/alfwrapper/last-good")
        assert scene.run("systemctl start ssh.service", check=False).returncode
        assert scene.output("ss -Hltn sport = :22") == ""

    def test_undo_restores_everything_even_while_a_login_keeps_the_services_cgroup(self, scene, before):
        # This stands for a login that PAM did not move to a session of its own.
        scene.afterwards("kill $(cat /run/login.pid); rm /run/login.pid")
        scene.run("""
            sleep infinity >/dev/null 2>&1 &
            echo $! | tee /run/login.pid >/sys/fs/cgroup/system.slice/ssh.service/cgroup.procs
            alfwrapper protect --undo ssh.socket
            grep -q ssh.service /proc/$!/cgroup
        """)
        assert scene.output(STATE) == before
        assert scene.logs_in(STRANGER) and scene.status() == {}


def test_it_refuses_to_lock_out_its_own_session_even_through_sudo(scene):
    before = scene.output(STATE)
    result = scene.far(STRANGER, f"ssh admin@{SERVER} sudo alfwrapper protect ssh.socket {RULES}", check=False)
    assert result.returncode == 2 and f"lock out your SSH connection from 192.0.2.{STRANGER}" in result.stderr
    assert scene.output(STATE) == before


def test_it_refuses_to_move_sshd_from_its_own_port(scene):
    scene.afterwards("systemctl restart ssh.service")
    scene.file("/etc/ssh/sshd_config.d/port.conf", "Port 2222\n")
    scene.run("systemctl restart ssh.service")
    result = scene.far(FRIEND, f"ssh -p 2222 {SERVER} alfwrapper protect ssh.socket {RULES}", check=False)
    assert result.returncode == 2 and "ListenStream=2222" in result.stderr
    for first in ("true", "systemctl stop ssh.service"):
        from_a_console = scene.run(f"{first}; alfwrapper protect ssh.socket {RULES}", check=False)
        assert from_a_console.returncode == 2 and "would leave port 2222" in from_a_console.stderr


def test_a_filter_that_does_not_compile_stops_nothing(scene):
    scene.file("/etc/broken.c", "int filter(struct __sk_buff *skb) { return undeclared; }\n")
    before = scene.output(STATE), scene.show("ssh.service", "InvocationID")
    result = scene.run("alfwrapper protect ssh.socket --filter /etc/broken.c", check=False)
    print(result.stderr)
    assert result.returncode == 2
    assert "broken.c:1" in result.stderr and "undeclared" in result.stderr
    assert (scene.output(STATE), scene.show("ssh.service", "InvocationID")) == before
    assert scene.logs_in(STRANGER)


def test_it_refuses_to_move_sshd_to_more_addresses(scene):
    scene.afterwards("systemctl restart ssh.service")
    scene.file("/etc/ssh/sshd_config.d/address.conf", "ListenAddress 127.0.0.1\n")
    scene.run("systemctl restart ssh.service")
    result = scene.run("alfwrapper protect ssh.socket --deny 192.0.2.99", check=False)
    assert result.returncode == 2 and "would move to all" in result.stderr


def test_it_names_a_drop_in_that_would_clear_its_rules_and_a_second_socket(scene):
    scene.unit("second.socket", "[Socket]\nListenStream=8099\nService=web.service\n")
    scene.web(rules="", hook="", wrapper="")
    scene.run("systemctl start web.socket second.socket")
    scene.file(f"{UNITS}/web.socket.d/later.conf", "[X-Alfwrapper]\nAllow=\nAllow=any\n")
    protect = f"alfwrapper protect web.socket --allow {ALLOWED}"
    assert "later.conf:2: this would clear" in scene.run(protect, check=False).stderr
    scene.run(f"rm {UNITS}/web.socket.d/later.conf")
    assert "second.socket also leads to web.service" in scene.run(protect, timeout=300).stderr
    scene.run("alfwrapper protect --undo web; systemctl is-active second.socket")


def test_a_service_that_cannot_start_is_rolled_back_and_dependent_units_keep_running(scene):
    scene.unit("needy.service", "[Unit]\nRequires=web.socket\n[Service]\nExecStart=sleep infinity\n")
    scene.unit("needier.service", "[Unit]\nBindsTo=needy.service\n[Service]\nExecStart=sleep infinity\n")
    # The sleep stands for a long list or a compile, which outlasts the unit's own timeout.
    slow = "TimeoutSec=2\nExecStartPost=sh -c 'test ! -e /run/web-may-start || sleep 2.5'"
    scene.web(rules="", hook=slow, wrapper="", service="ExecStartPre=ls /run/web-may-start")
    scene.forget_rules_afterwards()
    scene.afterwards("rm -f /run/web-may-start")
    scene.run("systemctl start needier.service")
    states = "systemctl is-active web.socket needy.service needier.service web.service || true"
    protect = f"alfwrapper protect web.socket --allow {ALLOWED}"

    result = scene.run(protect, check=False, timeout=300)
    assert result.returncode == 2 and "web-may-start" in result.stderr and "all is back" in result.stderr
    assert scene.output(f"test ! -e {UNITS}/web.socket.d; {states}").split() == ["active"] * 3 + ["inactive"]

    scene.run(f"touch /run/web-may-start; {protect}", timeout=300)
    assert scene.output(states).split() == ["active"] * 3 + ["inactive"]
    assert (
        scene.show("web.socket", "TimeoutUSec") == "10min"
        and scene.show("web.service", "TimeoutStartUSec") == "1min 30s"
    )
    scene.assert_filtered()

    # A second protect does not open the socket, and neither does a restart after its rule was misspelt.
    result = scene.run("alfwrapper protect web.socket --deny ::1", check=False)
    assert result.returncode == 2 and "to everyone" in result.stderr
    scene.run(
        f"sed -i s/^Allow=/Alow=/ {UNITS}/web.socket.d/alfwrapper.conf; systemctl restart web.socket", timeout=300
    )
    scene.assert_filtered()
    assert "last in force" in scene.status()["web"]["problems"][0]


def test_a_socket_that_conflicts_with_an_enabled_service_as_on_fedora(scene):
    install = "[Install]\nWantedBy=multi-user.target\n"
    scene.unit("twin.socket", f"[Unit]\nConflicts=twin.service\n[Socket]\nListenStream={PORT}\nAccept=yes\n")
    scene.unit("twin@.service", "[Service]\nStandardInput=socket\nExecStart=echo hello\n")
    scene.unit("twin.service", f"[Service]\nExecStart=sleep infinity\n{install}")
    scene.afterwards("systemctl disable twin.service")
    scene.run("systemctl enable --now twin.service")
    protect = f"alfwrapper protect twin.socket --allow {ALLOWED}"
    result = scene.run(protect, check=False)
    assert result.returncode == 2 and "`alfwrapper protect twin.service`" in result.stderr

    # The first release did not refuse, and left the service enabled but stopped.
    scene.run(f"systemctl disable --now twin.service; {protect}; systemctl enable twin.service", timeout=300)
    assert scene.ask(ALLOWED, DENIED) == ["hello", "dropped"]
    scene.run("alfwrapper protect --undo twin.socket; systemctl is-active twin.service")


def test_sections_add_up_and_a_trial_that_is_not_confirmed_leaves_nothing(scene):
    other_port, third = PORT + 1, "127.0.0.3"
    scene.unit("web.socket.d/port.conf", f"[Socket]\nListenStream={other_port}\n")
    scene.web(rules="", hook="", wrapper="")
    scene.file("/etc/alfwrapper/sets/near.set", "[Set]\nHost=localhost\n")
    scene.forget_rules_afterwards()
    scene.afterwards("rm -r /var/lib/alfwrapper/sets")
    permanent = f"cat {UNITS}/web.socket.d/alfwrapper.conf"

    def protect(words):
        return scene.run(f"alfwrapper protect web.socket {words}", timeout=300)

    def admitted(port):
        answers = scene.ask(ALLOWED, DENIED, third, port=port)
        return [answer.removeprefix("hello, ") for answer in answers if answer != "dropped"]

    scene.run("systemctl stop alfwrapper-update.timer")
    assert "fetching @near" in protect("--allow @near").stderr
    scene.run("systemctl is-active alfwrapper-update.timer")
    before = scene.output(permanent)

    # The second trial starts from the permanent rules, and goes back to them.
    protect(f"--try 1h --allow {DENIED}")
    assert admitted(PORT) == [DENIED]
    said, _, changed = protect(f"--try 1h --port {other_port} --allow {third}").stdout.partition("Changed:")
    assert f"- Allow={DENIED}" in changed
    assert "Allow=@near" in said and f"[{other_port}] Allow={third}" in said and DENIED not in said
    assert (admitted(PORT), admitted(other_port)) == ([ALLOWED], [third])
    assert scene.output(permanent) == before
    scene.run("systemctl stop 'alfwrapper-trial@*'", timeout=300)
    assert admitted(other_port) == [ALLOWED]
    assert "not on trial" in scene.run("alfwrapper protect --confirm web", check=False).stderr

    # A plain protect ends a trial, and keeps nothing of it.
    protect(f"--try 1h --allow {DENIED}")
    protect(f"--port {other_port} --allow {third}")
    scene.await_trials()
    assert (admitted(PORT), admitted(other_port)) == ([ALLOWED], [third])

    # Killed after it wrote the drop-ins, a trial ends at once.
    scene.run(
        f"""
        alfwrapper protect web.socket --try 1h --port {other_port} --allow any &
        until [ -e /run/systemd/system.control/web.service.d/alfwrapper-web.conf ]; do sleep 0.1; done
        kill -KILL $!
        """,
        timeout=300,
    )
    scene.await_trials()
    assert admitted(other_port) == [third]

    # The drop-in of a unit that has been removed goes too.
    scene.run(f"cp -r {UNITS}/web.socket.d {UNITS}/gone.socket.d; rm {UNITS}/gone.socket.d/port.conf")
    scene.run("alfwrapper protect --undo --all", timeout=300)
    assert scene.output(f"find {UNITS} /run/systemd -name 'alfwrapper*.conf'") == ""
    assert scene.ask(ALLOWED, port=other_port) == ["refused"], "the socket was stopped before"


@pytest.mark.only_on("debian12", "debian13")
def test_units_are_read_as_this_systemd_reads_them(scene):
    scene.unit("a-b@.socket", f"[Socket]\nListenStream={PORT}\n")
    scene.afterwards(f"rm {UNITS}/other@.socket")
    for folder in ("a-b@lab", "a-b@", "a-@lab", "a-@", "a-", "other@lab", "other@", "other@office"):
        scene.unit(f"{folder}.socket.d/{folder.replace('@', '_')}.conf", "[Socket]\n")
        scene.unit(f"{folder}.socket.d/same{folder[0]}{len(folder) % 2}.conf", "[Socket]\n")
    scene.run(f"ln -s a-b@.socket {UNITS}/other@.socket; systemctl daemon-reload")
    unit = "python3 -c 'from alfwrapper.systemd.units import Unit; print({})'"
    found = scene.output(unit.format('*Unit("other@lab.socket", False).paths[1:]'))
    assert len(found.split()) > 7 and found == scene.show("a-b@lab.socket", "DropInPaths")

    scene.file("/home/alice/state.service", "[Service]\nExecStart=%S/program\n")
    path = scene.as_alice(unit.format('Unit("./state.service", True).last("Service", "ExecStart")')).stdout.strip()
    said = scene.as_alice("XDG_RUNTIME_DIR=/tmp systemd-analyze --user verify ./state.service", check=False).stderr
    assert f"Command {path} is not executable" in said
