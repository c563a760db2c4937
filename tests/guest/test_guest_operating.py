"""Reloads, names and `audit`, where they depend on systemd."""

import json

import pytest
from guest_scene import ALLOWED, COMPANION, DENIED, HOOK, PORT, PYTHON, UNITS

pytestmark = pytest.mark.only_on("debian13")

SERVICE_PORT = PORT + 1


def audit(scene):
    done = scene.run("alfwrapper audit --json", check=False, timeout=300)
    assert done.returncode == 1, done.stderr  # The guest's sshd is open.
    result = json.loads(done.stdout)
    listeners = {int(each["address"].rpartition(":")[2]): each for each in result["listeners"]}
    return listeners, {each["unit"]: each["state"] for each in result["units"]}


def test_units_follow_edits_and_are_audited(scene):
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
    # The advice needs no restart, which systemd refuses for a socket whose service runs.
    scene.run("systemctl daemon-reload; systemctl start bare.service")
    scene.run("alfwrapper audit | grep -o '`alfwrapper attach [^`]*' | tr -d '`' | sh -e", timeout=300)
    units = audit(scene)[1]
    assert [units[name] for name in ("whole.service", "bare.socket")] == ["in force"] * 2
    assert scene.ask(ALLOWED, port=PORT + 2) == ["dropped"]


def test_audit_sees_users_units_private_networks_and_the_kernels_ports(scene):
    rules = f"[X-Alfwrapper]\nAllow={ALLOWED}\n"
    start = f"[Service]\nExecStart=alfwrapper run --listen {PORT} --allow {ALLOWED} -- sleep infinity\n"
    scene.as_alice("mkdir -p .config/systemd/user")  # Later tests need these folders to be hers.
    scene.file("/home/alice/.config/systemd/user/good.service", start)
    scene.file("/home/alice/.config/systemd/user/idle.service", f"[Service]\nExecStart=sleep infinity\n{rules}")
    scene.unit("apart.service", f"{COMPANION}[Service]\nPrivateNetwork=yes\nExecStart=sleep infinity\n{rules}")
    scene.unit("aside.socket", f"[Socket]\nPrivateNetwork=yes\nListenStream={PORT}\n{HOOK}\n{rules}")
    scene.unit("aside.service", "[Service]\nExecStart=sleep infinity\n")
    program = """
        import socket, time
        sctp, lite = socket.socket(socket.AF_INET6, proto=132), socket.socket(type=socket.SOCK_DGRAM, proto=136)
        sctp.bind(("", 9000)), sctp.listen(), lite.bind(("", 9001))
        time.sleep(999)
    """
    scene.file("/run/other.py", program)
    tunnel = "ExecStartPre=ip link add wg0 up type wireguard\n"
    scene.unit("other.service", f"{COMPANION}[Service]\n{tunnel}ExecStart={PYTHON} /run/other.py\n{rules}")
    scene.afterwards("ip link delete wg0; systemctl stop user@$(id -u alice)")
    scene.run("systemctl daemon-reload; systemctl start apart aside.socket other user@$(id -u alice)", timeout=400)
    scene.as_alice("systemctl --user start good idle")
    scene.await_listener(PORT)

    result = json.loads(scene.run("alfwrapper audit --json", check=False, timeout=300).stdout)
    units = {each["unit"]: each["state"] for each in result["units"]}
    assert result["unchecked"] == [] and units["alice/idle.service"] == "not in force"
    assert [units[name] for name in ("alice/good.service", "apart.service", "aside.socket")] == ["in force"] * 3
    states = {each["address"]: each["state"] for each in result["listeners"]}
    assert states["sctp:[::]:9000"] == states["udplite:0.0.0.0:9001"] == "open"
    assert [each["state"] for each in result["listeners"] if "tunnel" in (each["note"] or "")] == ["open"] * 2


@pytest.mark.only_on("debian12", "debian13")
def test_kernel_tells_a_chosen_udp_port_from_one_that_it_picked(scene):
    program = """
        import socket
        from alfwrapper.kernel import chosen_ports, sockets
        server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("", 51820)), client.sendto(b"", ("127.0.0.1", 9))
        print(*(sockets.cookie(each) in chosen_ports.cookies() for each in (server, client)))
    """
    scene.file("/run/chosen.py", program)
    assert scene.output("python3 /run/chosen.py") == "True False"


@pytest.mark.only_on("debian12")
def test_bare_name_means_the_service_unless_only_its_socket_has_rules(scene):
    scene.web(rules="", hook="", wrapper="")
    scene.unit("local.socket", "[Socket]\nListenStream=/run/local.sock\n")
    scene.unit("ruled.socket", f"[Socket]\nListenStream={PORT + 1}\n{HOOK}\n[X-Alfwrapper]\nAllow={ALLOWED}\n")
    for name in ("local", "ruled"):
        scene.unit(f"{name}.service", "[Service]\nExecStart=sleep infinity\n")
    scene.start("web.socket local.socket")
    program = "import sys, alfwrapper.control.protect.finding as finding; print(*map(finding.unit_name, sys.argv[1:]))"
    assert scene.output(f"python3 -c '{program}' web local ruled") == "web.service local.service ruled.socket"
    refusal = scene.run(f"alfwrapper protect openssh-server --allow {ALLOWED}", check=False).stderr
    assert "the package openssh-server has ssh.service" in refusal
