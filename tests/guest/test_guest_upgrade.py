"""An upgrade from the first release's .deb, on a machine whose sshd that release protects."""

import pytest
from first_release import extract
from guest_image import GUESTS, run_on_host
from guest_machine import booted
from guest_scene import NETWORK, SERVER, Scene, prepare

FRIEND, STRANGER, KNOCKER = 10, 11, 12
KEY = "/etc/alfwrapper/laptop.key"
BROKER = "alfwrapper-broker.service"
PATIENCE = "/run/systemd/system/ssh.socket.d/timeout.conf"


@pytest.fixture
def scene(tmp_path):
    """A guest of its own, which has never seen the current package."""
    run_on_host(extract(tmp_path / "tree") / "debian/build", tmp_path)
    (package,) = tmp_path.glob("*.deb")
    with booted(GUESTS["debian12"], package) as guest:
        prepare(guest)
        yield Scene(guest)


def assert_only_the_friend_logs_in(scene):
    assert scene.logs_in(FRIEND) and not scene.logs_in(STRANGER)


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
    assert scene.status()["ssh"]["problems"] == []
    assert scene.show("ssh.socket", "TimeoutUSec") == "10min"
    assert scene.show(BROKER, "InvocationID") not in ("", old_broker)
    assert scene.show("alfwrapper-broker.socket", "UnitFileState") == "disabled"
    assert scene.show("alfwrapper-update.timer", "ActiveState") == "active"

    purge = scene.run("apt-get --yes purge alfwrapper", check=False)
    assert purge.returncode and "  ssh.socket: /etc/systemd/system/ssh.socket.d/" in purge.stdout + purge.stderr
    assert scene.show(BROKER, "ActiveState") == "active"

    scene.guest.reboot()
    scene.run(NETWORK)
    assert_only_the_friend_logs_in(scene)
    scene.far(KNOCKER, f"alfwrapper knock {SERVER} 22 --key {KEY} --timeout 60s")
    assert scene.logs_in(KNOCKER)

    scene.run("alfwrapper protect --undo ssh.socket", timeout=300)
    scene.run(f"dpkg --purge alfwrapper; test -s {KEY}; test ! -e /var/cache/alfwrapper")
    assert scene.logs_in(STRANGER)
