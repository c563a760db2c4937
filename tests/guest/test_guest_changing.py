"""Changing the rules of protected units from day to day: --add, --remove, --diff, `show`, `explain` and Ansible."""

import json
import os
import select
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from guest_scene import ALLOWED, DENIED, INSIDE, PORT, PYTHON, SERVER, UNITS

pytestmark = pytest.mark.only_on("debian12")

PLAYBOOK = Path(__file__).parents[2] / "examples/ansible"
THIRD = "127.0.0.3"
SHOWN = f"""\
[Target container:wiki]
# No filter has these rules now. They hold from its next start.
[X-Alfwrapper]
Allow=private

[Target machine]
[X-Alfwrapper {PORT}:tcp]
Allow=192.0.2.10

[Target ssh.service]
[X-Alfwrapper]
Allow=192.0.2.10
"""
# Ansible would take minutes under emulation. So it runs on the host, where this passes its commands on to the guest.
RELAY = """#!/usr/bin/python3
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect(os.path.dirname(sys.argv[0]) + "/socket")
    sock.sendall(json.dumps([sys.argv[1:], sys.stdin.read() if "/dev/stdin" in sys.argv else ""]).encode() + b"\\n")
    status, out, err = json.load(sock.makefile())
sys.stdout.write(out), sys.stderr.write(err), sys.exit(status)
"""


def admitted(scene):
    return [each.removeprefix("hello, ") for each in scene.ask(ALLOWED, DENIED, THIRD) if each != "dropped"]


def changes(scene, words):
    said = json.loads(scene.output(f"alfwrapper protect --json {words}"))
    return said["changed"], said["added"], said["removed"]


def play(scene, folder, *options):
    """Returns how many tasks changed something."""
    (folder / "alfwrapper").write_text(RELAY)
    (folder / "alfwrapper").chmod(0o755)
    (folder / "socket").unlink(missing_ok=True)
    command = ["ansible-playbook", "-i", "guest,", "-c", "local", "-e", "ansible_become=false", "firewall.yml"]
    command += ["-e", "ansible_python_interpreter=/usr/bin/python3", *options]
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder), "LC_ALL": "C.UTF-8"}
    with socket.socket(socket.AF_UNIX) as relay, open(folder / "log", "w") as log:
        relay.bind(str(folder / "socket"))
        relay.listen()
        how = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(command, **how) as ansible:
            while ansible.poll() is None:
                if select.select([relay], [], [], 0.2)[0]:
                    with relay.accept()[0] as sock, sock.makefile() as request:
                        words, text = json.loads(request.readline())
                        done = scene.run(f"printf %s {shlex.quote(text)} | alfwrapper {shlex.join(words)}", check=False)
                        sock.sendall(json.dumps([done.returncode, done.stdout, done.stderr]).encode())
    said = (folder / "log").read_text()
    assert ansible.returncode == 0, said
    return int(said.rpartition("changed=")[2].split()[0])


def test_a_services_clients_are_added_removed_saved_and_restored(scene, tmp_path):
    scene.web(rules="", hook="", wrapper="")
    scene.forget_rules_afterwards()
    scene.run("systemctl start web.socket web.service")
    drop_in = f"{UNITS}/web.service.d/alfwrapper.conf"
    assert changes(scene, f"web --diff --allow {ALLOWED}") == (True, [f"Allow={ALLOWED}"], [])
    assert f"+ Allow={ALLOWED}" in scene.output(f"test ! -e {drop_in}; alfwrapper protect web --allow {ALLOWED}")

    said = scene.run(f"alfwrapper explain {DENIED} --port {PORT}", check=False)
    assert said.returncode == 1 and said.stdout.endswith(f"  alfwrapper protect web.service --add --allow {DENIED}\n")
    assert scene.run(said.stdout.splitlines()[-1]).stderr == ""
    assert admitted(scene) == [ALLOWED, DENIED]

    scene.run(f"alfwrapper show >/run/saved.rules; touch -d @1 {drop_in}")
    assert scene.output(f"alfwrapper protect web --allow {DENIED}/32,{ALLOWED}") == "web.service: unchanged"
    assert scene.output(f"stat -c %Y {drop_in}") == "1"

    # At a terminal, a second --allow asks before it cuts anybody off.
    typed = f"echo add | script -qec 'alfwrapper protect web --allow {THIRD}' /dev/null"
    assert "would replace" in scene.output(typed) and admitted(scene) == [ALLOWED, DENIED, THIRD]

    scene.run(f"sed -i s/^Allow=/Alow=/ {drop_in}")
    assert "Alow=" in scene.run(f"alfwrapper protect web --remove --allow {THIRD}", check=False).stderr
    assert changes(scene, "--rules /run/saved.rules") == (True, [], [f"web.service: Allow={THIRD}"])

    folder = shutil.copytree(PLAYBOOK, tmp_path / "ansible")
    (folder / "server.rules").write_text(f"[Target web.service]\nAllow={THIRD}\n")
    assert (play(scene, folder, "--check"), admitted(scene)) == (1, [ALLOWED, DENIED])
    assert (play(scene, folder), play(scene, folder)) == (2, 0)
    scene.await_trials()
    assert admitted(scene) == [THIRD]
    assert scene.output("alfwrapper protect --confirm web") == "web.service: unchanged"

    assert changes(scene, f"web --remove --allow {THIRD}") == (True, ["Deny=any"], [f"Allow={THIRD}"])
    assert admitted(scene) == []


def test_a_socket_is_restarted_only_if_something_changes(scene):
    scene.web(rules="", hook="", wrapper="")
    scene.file("/etc/clients.txt", f"{ALLOWED}\n")
    scene.forget_rules_afterwards()
    words = "web.socket --allow-file /etc/clients.txt"
    assert changes(scene, words) == (True, ["AllowFile=/etc/clients.txt"], [])
    started = scene.show("web.socket", "InvocationID")
    assert changes(scene, words) == (False, [], []) and scene.show("web.socket", "InvocationID") == started
    scene.run(f"echo {THIRD} >>/etc/clients.txt")
    assert changes(scene, words) == (True, [], []) and admitted(scene) == [ALLOWED, THIRD]
    assert "\nAllowFile=/etc/clients.txt" in scene.output("systemctl stop web.socket web.service; alfwrapper show web")


def test_what_show_printed_closes_an_open_server_over_ssh_and_explain_opens_a_port_of_the_machine(scene):
    def gets_in(host):
        return scene.reach(host, PORT) == "connected"

    scene.network()
    scene.unit("stray.service", f"[Service]\nType=notify\nExecStart={PYTHON} {INSIDE}/greeter.py {PORT}\n")
    scene.file("/run/server.rules", SHOWN)
    scene.afterwards("alfwrapper protect --undo --all")
    scene.start("stray.service ssh.service")
    assert gets_in(11)
    scene.far(10, f"ssh {SERVER} alfwrapper protect --rules /run/server.rules --try 1h")
    scene.far(10, f"ssh {SERVER} alfwrapper protect --confirm --all")
    assert gets_in(10) and not gets_in(11) and not scene.logs_in(11)
    assert scene.run("alfwrapper show").stdout == SHOWN
    assert changes(scene, "--rules /run/server.rules") == (False, [], [])

    scene.run(scene.output(f"alfwrapper explain 192.0.2.11 --port {PORT}", check=False).splitlines()[-1])
    assert changes(scene, f"--machine --remove --port {PORT}:tcp --allow 192.0.2.10")[1:] == (
        [],
        [f"[{PORT}:tcp] Allow=192.0.2.10"],
    )
    assert gets_in(11) and not gets_in(10)
    assert changes(scene, "--container wiki --diff --add --allow ::1") == (True, ["Allow=::1"], [])
