"""The owner is never locked out of Debian's own sshd."""

import re

import pytest
from guest_machine import TREE
from guest_scene import NETWORK, SERVER, UNITS

FRIEND, STRANGER = 10, 11
LIST, KEY = "/etc/alfwrapper/friends.txt", "/etc/alfwrapper/owner.key"
LOCK_OUT = f"alfwrapper protect ssh.service --force --allow 192.0.2.{STRANGER} --try"


def admitted(scene):
    return [host for host in (FRIEND, STRANGER) if scene.logs_in(host)]


def documented_recovery():
    section = (TREE / "docs/recovery.md").read_text().partition("without alfwrapper\n")[2]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


@pytest.mark.only_on("debian12")
def test_an_allowed_login_stays_possible(scene):
    scene.network()
    scene.file(LIST, f"192.0.2.{FRIEND}\n")
    scene.run(f"alfwrapper keygen {KEY}")
    scene.protect_ssh(f"--try 1h --allow-file {LIST} --knock-key {KEY}", "ssh.service")
    scene.far(FRIEND, f"ssh {SERVER} alfwrapper protect --confirm ssh")
    assert admitted(scene) == [FRIEND]
    assert scene.status()["ssh"]["problems"] == []

    # A deleted key and a broken list, which stay that way to the end, and an edit that would open the port.
    scene.file(edit := f"{UNITS}/ssh.service.d/edit.conf", "[X-Alfwrapper]\nDryRun=yes\n")
    scene.run(f"rm {KEY}; echo '<html>502 Bad Gateway</html>' >{LIST}; systemctl restart ssh.service", timeout=300)
    assert admitted(scene) == [FRIEND]
    problems = " ".join(scene.status()["ssh"]["problems"])
    assert KEY in problems and LIST in problems and "last in force" in problems
    scene.run(f"rm {edit}")

    # A trial whose SSH session dies in the middle, and whose time then runs out.
    scene.far(
        FRIEND,
        f"""
        ssh -tt {SERVER} {LOCK_OUT} 12s </dev/null &
        until [ -e /run/systemd/system.control/ssh.service.d/alfwrapper.conf ]; do kill -0 $!; sleep 0.1; done
        kill -KILL $!
        flock /run/alfwrapper/protect.lock true
        """,
    )
    assert not scene.logs_in(FRIEND)
    scene.await_trials()
    assert admitted(scene) == [FRIEND]

    # A trial that a power cut ends, so that nothing can clean up.
    scene.run(f"{LOCK_OUT} 1h; sync")
    assert admitted(scene) == [STRANGER]
    assert scene.output(f"grep -rl 192.0.2.{STRANGER} {UNITS} || true") == ""
    scene.guest.power_off()
    scene.guest.power_on()
    scene.run(NETWORK)
    assert admitted(scene) == [FRIEND]

    scene.run(f"set +e\n{documented_recovery()}")
    assert admitted(scene) == [FRIEND, STRANGER]
    scene.run(f"rm -rf /var/lib/alfwrapper/last-good/ssh.service; rmdir {UNITS}/ssh.service.d")
