"""Debian's own daemons, each protected by its recipe in the manual. The tests share them, and run in this order."""

import pytest
from guest_knocks import KEY, PROXY
from guest_scene import ALLOWED, DENIED, INSIDE, PYTHON, SERVER
from recipes import recipe

pytestmark = pytest.mark.only_on("debian13")

LOG = "/var/log/prowler"
PORTS = "80 5432 6379 53 2222"
ADDED_PORTS = "8088 6380 2223"
ANSWERS = {
    "http:80": "200",
    "postgres:5432": "postgres",
    "redis:6379": "+PONG",
    "dns:example.net": "192.0.2.99",  # From an upstream server whose address the rules deny.
    "ssh:2222": "SSH-2.0",
}
UNBOUND = """
    server:
        do-not-query-localhost: no
        module-config: "iterator"
        udp-connect: no
    forward-zone:
        name: "."
        forward-addr: 127.0.0.2@5300
"""
PROXY_SITE = """
    server {
        listen 8088;
        location /allowed { proxy_pass http://127.0.0.5:9001; }
        location /port { proxy_pass http://127.0.0.5:9002; }
        location /address { proxy_pass http://127.0.0.6:9001; }
    }
"""


class Daemons:
    def __init__(self, scene):
        self.scene = scene
        self.postgres = f"postgresql@{scene.output('ls /etc/postgresql')}-main.service"
        self.units = f"nginx.service {self.postgres} redis-server.service unbound.service ssh.service"
        self.said = {}

    def talk(self, *requests):
        return self.scene.output(f"{PYTHON} {INSIDE}/talk.py {' '.join(requests)}", timeout=400).split()

    def leaks(self):
        """The ports that let the denied client in, once it has had six more rounds."""
        script = f"""
            touch {LOG}.rounds; before=$(wc -l <{LOG}.rounds)
            until [ $(wc -l <{LOG}.rounds) -gt $((before + 2)) ]; do sleep 0.5; done
            sort -u {LOG}
        """
        return set(self.scene.output(script).split())

    def assert_protected(self):
        assert self.talk(*ANSWERS) == list(ANSWERS.values())
        assert self.leaks() == set()

    def pids(self):
        return self.scene.output(f"systemctl show --value --property=MainPID {self.units}").split()


@pytest.fixture(scope="module")
def daemons(shared_scene):
    scene, made = shared_scene, Daemons(shared_scene)
    scene.afterwards(f"systemctl restart ssh.service; rm -f {LOG} {LOG}.rounds")
    scene.file("/etc/ssh/sshd_config.d/port.conf", "Port 2222\n")
    scene.file("/etc/unbound/unbound.conf.d/upstream.conf", UNBOUND)
    early = "[Unit]\nDefaultDependencies=no\nAfter=local-fs.target\n[Install]\nWantedBy=sysinit.target\n[Service]\n"
    scene.unit("prowler.service", f"{early}ExecStart={PYTHON} {INSIDE}/prowler.py {DENIED} {LOG} {PORTS} {ADDED_PORTS}")
    scene.unit("upstream.service", f"{early}ExecStart={PYTHON} {INSIDE}/upstream.py")
    others = "nginx.service redis-server.service unbound.service prowler.service upstream.service"
    scene.stop_afterwards(*others.split(), made.postgres)
    scene.afterwards(f"systemctl disable {others} {made.postgres}; alfwrapper protect --undo --all")
    scene.afterwards(f"rm {KEY}")
    scene.run(f"systemctl enable {others} {made.postgres}; systemctl restart {made.units} {others}", timeout=400)
    return made


def test_one_command_protects_each_running_daemon(daemons):
    scene = daemons.scene
    assert daemons.talk(*ANSWERS) == list(ANSWERS.values())
    assert daemons.leaks() == {*PORTS.split(), "53/udp"}, "the control: without protection, every port leaks"
    before = daemons.pids()

    refusal = scene.run(
        f"systemctl start postgresql; alfwrapper protect postgresql.service --allow {ALLOWED}", check=False
    )
    assert refusal.returncode == 2 and f"protect {daemons.postgres} instead" in refusal.stderr
    scene.run(f"""{PYTHON} -c 'import socket, time
c = socket.create_connection(("127.0.0.1", 6379), source_address=("127.0.0.9", 0)); time.sleep(300)' &""")
    for unit, title in zip(daemons.units.split(), ("nginx", "PostgreSQL", "Redis", "unbound", "sshd")):
        script = recipe(title).replace("localhost", ALLOWED).replace("postgresql@15-main.service", daemons.postgres)
        daemons.said[unit] = scene.run(script)
    assert "tcp:0.0.0.0:80" in daemons.said["nginx.service"].stdout
    assert "udp:127.0.0.1:53" in daemons.said["unbound.service"].stdout
    assert "127.0.0.9" in daemons.said["redis-server.service"].stderr
    assert daemons.pids() == before
    scene.run(f": >{LOG}")
    daemons.assert_protected()


def test_denied_client_gets_through_no_crash_reload_or_new_port(daemons):
    scene = daemons.scene
    before = daemons.pids()
    scene.run(
        f"""
        systemctl kill --signal=KILL {daemons.units}
        for pid in {" ".join(before)}; do while [ -e /proc/$pid ]; do sleep 0.2; done; done
        sleep 2; systemctl start {daemons.units}
        """,
    )
    assert not set(daemons.pids()) & set(before)
    daemons.assert_protected()
    scene.file("/etc/nginx/conf.d/proxy.conf", PROXY_SITE)
    scene.file("/etc/ssh/sshd_config.d/second-port.conf", "Port 2223\n")
    scene.run(f"systemctl reload {daemons.units.replace('redis-server.service', '')}; redis-cli config set port 6380")
    assert daemons.talk("http:8088:allowed", "redis:6380", "ssh:2223") == ["200", "+PONG", "SSH-2.0"]
    scene.run("redis-cli -p 6380 config set port 6379; redis-cli config set bind 0.0.0.0")
    daemons.assert_protected()


def test_reverse_proxy_reaches_its_one_back_end(daemons):
    scene, requests = daemons.scene, [f"http:8088:{path}" for path in ("allowed", "port", "address")]
    scene.file("/etc/nginx/conf.d/proxy.conf", PROXY_SITE)
    scene.run("systemctl reload nginx")
    assert daemons.talk(*requests) == ["200", "200", "200"]
    scene.run(f"alfwrapper protect nginx.service --allow {ALLOWED} --connect-allow '127.0.0.5 port 9001'")
    assert daemons.talk(*requests) == ["200", "502", "502"]
    scene.run("grep -q 'Operation not permitted' /var/log/nginx/error.log")


def test_resolver_with_outgoing_rules_serves_a_crowd_and_no_banned_client(daemons):
    scene = daemons.scene
    scene.run(
        f"alfwrapper protect unbound.service --allow {ALLOWED},127.16.0.0/12 --connect-allow '{DENIED} port 5300'"
    )
    scene.run("alfwrapper deny unbound 127.16.0.7")
    assert scene.output(f"{PYTHON} {INSIDE}/crowd.py 200", timeout=400) == "127.16.0.7"
    assert daemons.talk("dns:after.example.net") == ["192.0.2.99"] and daemons.leaks() == set()


def test_all_holds_after_a_reboot(daemons):
    daemons.scene.run(f"sync {LOG}")
    daemons.scene.guest.reboot()
    daemons.assert_protected()
    assert daemons.talk("http:8088:allowed", "http:8088:port") == ["200", "502"]


def test_signed_knock_opens_sshd_also_after_a_restart_with_a_session_open(daemons, scene):
    scene.network()
    login = f"ssh -p 2222 {PROXY} {SERVER}"
    assert scene.reach(20, 2222) == "dropped"
    # Without PAM the session stays in sshd's cgroup, which therefore outlives the restart.
    scene.file("/etc/ssh/sshd_config.d/no-pam.conf", "UsePAM no\n")
    scene.run("systemctl reload ssh.service")
    script = f"""
        {login} 'systemctl restart ssh.service; echo restarted; until [ -e /run/two ]; do sleep 1; done' >/run/one &
        until [ -s /run/one ]; do sleep 1; done
        alfwrapper knock {SERVER} 2222 --key {KEY} --udp 2>/dev/null
        {login} 'touch /run/two; echo in'
        wait $!; rm /run/one /run/two
    """
    assert scene.far(21, script, timeout=400).stdout == "in\n"
    assert scene.reach(22, 2222) == "dropped"
    filters = [each for each in scene.status().values() if each["unit"] == "ssh.service"]
    assert [(each["name"], each["problems"]) for each in filters] == [("ssh", [])]
    assert scene.output("ss -Hlnu sport = :2222") != "", "the keeper hears tokens in datagrams too"
    assert daemons.leaks() == set()


def test_undo_opens_a_running_service_again(daemons):
    before = daemons.pids()
    daemons.scene.run("alfwrapper protect --undo unbound.service")
    assert daemons.leaks() == {"53", "53/udp"} and daemons.pids() == before
