"""An upgrade from the last release's .deb, on a machine that also has drop-ins from the first."""

import pytest
from guest_pool import LAST_RELEASE
from guest_scene import ALLOWED, DENIED, INSIDE, NETWORK, PORT, PYTHON, SERVER, UNITS
from guest_thief import THIEF_PORT, WAYS, loot, make_thief
from test_compatibility import SERVICE_DROP_IN, SOCKET_DROP_IN

pytestmark = [pytest.mark.needs(LAST_RELEASE), pytest.mark.spoils_guest]

FRIEND, STRANGER, KNOCKER = 10, 11, 12
KEY = "/etc/alfwrapper/laptop.key"
BROKER = "alfwrapper-broker.service"
FIRST_DROP_INS = {
    "web.socket.d/alfwrapper.conf": SOCKET_DROP_IN.replace("192.0.2.0/24 localhost", f"{ALLOWED}\nKnockKeyFile={KEY}"),
    "web.service.d/alfwrapper-web.conf": SERVICE_DROP_IN,
}


def assert_only_the_friend_logs_in(scene):
    assert scene.logs_in(FRIEND) and not scene.logs_in(STRANGER)


def test_upgrade_takes_the_hooks_out_of_services_without_a_restart_or_an_open_moment(shared_scene, pool):
    scene = shared_scene
    units, leaks = "ssh.service thief.service", "/var/log/prowler"
    scene.run(NETWORK)
    make_thief(scene)
    early = "[Unit]\nDefaultDependencies=no\nAfter=local-fs.target\n[Install]\nWantedBy=sysinit.target\n[Service]\n"
    scene.unit("prowler.service", f"{early}ExecStart={PYTHON} {INSIDE}/prowler.py {DENIED} {leaks} 22 {THIEF_PORT}")
    scene.run(f"alfwrapper protect ssh.service --allow 192.0.2.{FRIEND}", timeout=900)
    scene.run(f"alfwrapper protect thief.service --allow {ALLOWED}; systemctl add-wants multi-user.target {units}")
    scene.run("systemctl start thief.service; systemctl enable --now prowler.service")
    assert loot(scene) == WAYS, "the control: under that release, every way works"
    pids = scene.show(units, "MainPID")
    for name, text in FIRST_DROP_INS.items():
        scene.unit(name, text.replace("COMMAND", "/usr/bin/alfwrapper"))
    scene.web(rules="", hook="", wrapper="")
    assert scene.show("web.socket", "TimeoutUSec") == "1min 30s"
    scene.run(f"alfwrapper keygen {KEY}; systemctl add-wants sockets.target web.socket; systemctl start {BROKER}")
    old_broker = scene.show(BROKER, "InvocationID")
    scene.run(f"alfwrapper protect ssh.service --try 1h --allow 192.0.2.{STRANGER}")

    scene.guest.put("/root/current.deb", pool.package.read_bytes())
    assert "warning" not in scene.run("dpkg --install /root/current.deb", timeout=900).stderr
    scene.run("systemctl stop 'alfwrapper-trial@*'", timeout=300)  # The earlier release's watchdog ends its trial.
    assert scene.show(units, "MainPID") == pids
    assert scene.output(f"cat {UNITS}/*.service.d/alfwrapper*.conf | grep -c ^Exec", check=False) == "0"
    assert scene.show("ssh.service", "TimeoutStartUSec") == "1min 30s"
    assert [each["problems"] for each in scene.status().values()] == [[], []]
    assert_only_the_friend_logs_in(scene)

    assert scene.show("web.socket", "TimeoutUSec") == "10min"
    assert scene.show(BROKER, "InvocationID") not in ("", old_broker)
    assert scene.show("alfwrapper-broker.socket", "UnitFileState") == "disabled"
    assert scene.show("alfwrapper-update.timer", "ActiveState") == "active"

    purge = scene.run("dpkg --purge alfwrapper", check=False)
    assert purge.returncode and "  web.socket: /etc/systemd/system/web.socket.d/" in purge.stdout + purge.stderr
    assert scene.show(BROKER, "ActiveState") == "active"

    # From here on, a start that needed the compiler would fail.
    scene.run("mv /usr/lib/python3/dist-packages/bcc /root")
    scene.run(f"systemctl restart thief.service; sync {leaks}")
    scene.guest.reboot()
    scene.run(NETWORK)
    assert_only_the_friend_logs_in(scene)
    scene.assert_filtered(THIEF_PORT)
    assert loot(scene) == []
    scene.assert_filtered()
    knock = f"alfwrapper knock {SERVER} {PORT} --key {KEY} --connect --timeout 60s </dev/null"
    assert scene.far(KNOCKER, knock).stdout == f"hello, 192.0.2.{KNOCKER}\n"
    assert scene.output(f"test -s {leaks}.rounds; systemctl is-active --quiet prowler.service; cat {leaks}") == ""
