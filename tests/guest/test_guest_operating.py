"""Last good copies, reloads and `audit`, where they depend on systemd."""

import json

import pytest
from guest_scene import ALLOWED, DENIED, HOOK, PORT, UNITS

pytestmark = pytest.mark.only_on("debian13")

SERVICE_PORT = PORT + 1


def audit(scene):
    done = scene.run("alfwrapper audit --json", check=False, timeout=300)
    assert done.returncode == 1, done.stderr  # The guest's sshd is open.
    result = json.loads(done.stdout)
    listeners = {int(each["address"].rpartition(":")[2]): each for each in result["listeners"]}
    return listeners, {each["unit"]: each["state"] for each in result["units"]}


def test_units_survive_broken_files_follow_edits_and_are_audited(scene):
    scene.file("/etc/web.list", ALLOWED)
    scene.afterwards("rm -rf /var/lib/alfwrapper/last-good/{web.socket,whole.service}")
    scene.stop_afterwards("whole.service")
    service = "[Service]\nExecStartPre=+alfwrapper attach --unit %n\nExecStart=sleep infinity\nTimeoutSec=600\n"
    scene.file("/usr/lib/systemd/system/whole.service", f"{service}[X-Alfwrapper]\nAllowFile=/etc/web.list\n")
    scene.unit("whole.socket", f"[Socket]\nListenStream={SERVICE_PORT}\n{HOOK.replace('%n', 'whole.service')}")
    scene.unit("bare.socket", f"[Socket]\nListenStream={PORT + 2}")
    scene.unit("bare.service", "[Service]\nExecStart=sleep infinity")
    scene.web(rules="AllowFile=/etc/web.list")
    scene.run("systemctl start web.socket; systemctl start bare.socket whole.socket whole.service", timeout=900)

    scene.run("echo '<html>' >/etc/web.list; systemctl restart web.socket whole.service")
    scene.assert_filtered()
    filters = scene.status()
    assert all("last good copy" in filters[name]["problems"][0] for name in ("web", "whole", "whole.socket"))
    listeners, units = audit(scene)
    assert (listeners[PORT]["state"], listeners[PORT]["unit"]) == ("filtered", "web.socket")
    assert (listeners[PORT + 2]["state"], listeners[PORT + 2]["unit"]) == ("open", "bare.socket")
    assert (listeners[22]["state"], listeners[22]["unit"], listeners[22]["process"]) == ("open", "ssh.service", "sshd")
    assert [units[name] for name in ("web.socket", "whole.socket", "whole.service")] == ["in force"] * 3

    # `systemctl edit --full` puts a copy of the unit in /etc. The new rule needs other code on the cgroup only.
    edit = f"s|AllowFile=.*|Allow={DENIED}\\\\nConnectDeny=192.0.2.7|"
    editor = f'#!/bin/sh\nfor last; do :; done\nsed -i "{edit}" "$last"\n'
    scene.file("/run/editor", editor, 0o755)
    scene.afterwards(f"rm -f {UNITS}/whole.service")
    scene.run("SYSTEMD_EDITOR='sh /run/editor' script -qec 'systemctl edit --full whole.service' /dev/null")
    assert f"{UNITS}/whole.service has changed" in scene.output("alfwrapper status whole")
    assert scene.output("alfwrapper reload whole.service").count("reloaded") == 2
    assert scene.ask(ALLOWED, port=SERVICE_PORT) == ["dropped"]
    filters = scene.status()
    for name in ("whole", "whole.socket"):
        assert filters[name]["rules"] == [f"Allow={DENIED}", "ConnectDeny=192.0.2.7"] and not filters[name]["problems"]

    scene.run("alfwrapper detach whole; systemctl stop web.socket web.service")
    scene.unit(
        "bare.socket.d/rules.conf", "[Socket]\nExecStartPost=+alfwrapper attach --unit %n\n[X-Alfwrapper]\nAllow=::1"
    )
    units = audit(scene)[1]
    assert [units[name] for name in ("whole.service", "bare.socket", "web.socket")] == ["not in force"] * 2 + [
        "stopped"
    ]
    assert "has no filter" in scene.run("alfwrapper reload whole.socket", check=False).stderr
