"""Upgrades from the .deb of each earlier release, on a machine whose sshd that release protects."""

import pytest
from first_release import FIRST, SECOND, extract
from guest_image import GUESTS, run_on_host
from guest_machine import booted
from guest_scene import ALLOWED, DENIED, INSIDE, NETWORK, PYTHON, SERVER, UNITS, Scene, prepare
from guest_thief import THIEF_PORT, WAYS, loot, make_thief

FRIEND, STRANGER, KNOCKER = 10, 11, 12
KEY = "/etc/alfwrapper/laptop.key"
BROKER = "alfwrapper-broker.service"
PATIENCE = "/run/systemd/system/ssh.socket.d/timeout.conf"


@pytest.fixture
def scene(tmp_path, release):
    """A guest of its own, which has never seen the current package."""
    run_on_host(extract(tmp_path / "tree", release) / "debian/build", tmp_path)
    (package,) = tmp_path.glob("*.deb")
    with booted(GUESTS["debian12"], package) as guest:
        prepare(guest)
        yield Scene(guest)


def assert_only_the_friend_logs_in(scene):
    assert scene.logs_in(FRIEND) and not scene.logs_in(STRANGER)


@pytest.mark.parametrize("release", [FIRST])
def test_debian12_keeps_its_login_through_an_upgrade_a_refused_purge_and_a_reboot(scene, debian_package):
    scene.run(NETWORK)
    scene.run(f"alfwrapper keygen {KEY}")
    # The first release compiles within the unit's timeout, which a slow guest exceeds. Only that release gets longer.
    scene.guest.put(PATIENCE, "[Socket]\nTimeoutSec=10min\n")
    scene.run(f"alfwrapper protect ssh.socket --allow 192.0.2.{FRIEND} --knock-key {KEY}", timeout=900)
    scene.run(f"rm {PATIENCE}; systemctl daemon-reload")
    assert scene.show("ssh.socket", "TimeoutUSec") == "1min 30s"
    scene.run(f"systemctl start {BROKER}")
    old_broker = scene.show(BROKER, "InvocationID")
    assert_only_the_friend_logs_in(scene)

    scene.guest.put("/root/current.deb", debian_package.read_bytes())
    upgrade = scene.run("dpkg --install /root/current.deb", timeout=900)
    assert "warning" not in upgrade.stderr
    assert_only_the_friend_logs_in(scene)
    assert "it still filters; restart it" in scene.status()["ssh"]["problems"][0]
    assert scene.show("ssh.socket", "TimeoutUSec") == "10min"
    assert scene.show(BROKER, "InvocationID") not in ("", old_broker)
    assert scene.show("alfwrapper-broker.socket", "UnitFileState") == "disabled"
    assert scene.show("alfwrapper-update.timer", "ActiveState") == "active"

    purge = scene.run("dpkg --purge alfwrapper", check=False)
    assert purge.returncode and "  ssh.socket: /etc/systemd/system/ssh.socket.d/" in purge.stdout + purge.stderr
    assert scene.show(BROKER, "ActiveState") == "active"

    scene.guest.reboot()
    scene.run(NETWORK)
    assert_only_the_friend_logs_in(scene)
    assert scene.status()["ssh"]["problems"] == []
    scene.far(KNOCKER, f"alfwrapper knock {SERVER} 22 --key {KEY} --timeout 60s")
    assert scene.logs_in(KNOCKER)

    scene.run("alfwrapper protect --undo ssh.socket", timeout=300)
    assert scene.logs_in(STRANGER)


@pytest.mark.parametrize("release", [SECOND])
def test_debian12_upgrade_takes_the_hooks_out_of_services_without_a_restart_or_an_open_moment(scene, debian_package):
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
    scene.run(f"alfwrapper protect ssh.service --try 1h --allow 192.0.2.{STRANGER}")

    scene.guest.put("/root/current.deb", debian_package.read_bytes())
    assert "warning" not in scene.run("dpkg --install /root/current.deb", timeout=900).stderr
    scene.run("systemctl stop 'alfwrapper-trial@*'", timeout=300)  # The earlier release's watchdog ends its trial.
    assert scene.show(units, "MainPID") == pids
    assert scene.output(f"cat {UNITS}/*.d/alfwrapper.conf | grep -c ^Exec", check=False) == "0"
    assert scene.show("ssh.service", "TimeoutStartUSec") == "1min 30s"
    assert [each["problems"] for each in scene.status().values()] == [[], []]
    assert_only_the_friend_logs_in(scene)

    # From here on, a start that needed the compiler would fail.
    scene.run("mv /usr/lib/python3/dist-packages/bcc /root")
    scene.run(f"systemctl restart thief.service; sync {leaks}")
    scene.guest.reboot()
    scene.run(NETWORK)
    assert_only_the_friend_logs_in(scene)
    scene.assert_filtered(THIEF_PORT)
    assert loot(scene) == []
    assert scene.output(f"test -s {leaks}.rounds; systemctl is-active --quiet prowler.service; cat {leaks}") == ""
