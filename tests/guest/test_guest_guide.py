"""The guide's commands, in order, on a server that starts out behind ufw."""

import re

import pytest
from guest_machine import TREE
from guest_scene import SERVER

pytestmark = [pytest.mark.needs("debian13"), pytest.mark.spoils_guest]  # Only that one has Docker.

ADMIN, FIRST_APP, SECOND_APP, STRANGER = CLIENTS = 10, 20, 21, 99
SSH, WEB, DATABASE, WIKI, STRAY = PORTS = 22, 80, 5432, 8080, 9999
POSTGRES, FOLDER = "postgresql@17-main.service", "/root/guide"
# The guide says that these exit with 1, in the first section and in the one about a blocked client.
FAILING = {("See what is open", "alfwrapper audit"), ("Find out why a client is blocked", "alfwrapper explain")}

# It prints the client and the port of each connection that succeeds. All are tried at once.
SCAN = f"""
import concurrent.futures, contextlib, itertools, socket
def attempt(client, port):
    with contextlib.suppress(TimeoutError):
        socket.create_connection(("{SERVER}", port), 2, (f"192.0.2.{{client}}", 0)).close()
        return f"{{client}} {{port}}"
pairs = list(itertools.product({CLIENTS}, {PORTS}))
with concurrent.futures.ThreadPoolExecutor(len(pairs)) as pool:
    print(*filter(None, pool.map(attempt, *zip(*pairs))), sep="\\n")
"""


def sections():
    """The heading and the commands of each section that has any."""
    _, *parts = re.split(r"^## (.*)\n", (TREE / "docs/guide.md").read_text(), flags=re.MULTILINE)
    for heading, text in zip(parts[::2], parts[1::2]):
        if commands := "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)).splitlines():
            yield heading, commands


def set_up_server(scene):
    """ufw passes all of the ports, so that each drop is alfwrapper's."""
    scene.network()
    scene.file(f"{FOLDER}/scan.py", SCAN)
    scene.file("/etc/postgresql/17/main/conf.d/listen.conf", "listen_addresses = '*'\n")
    scene.unit("stray.service", f"[Service]\nExecStart=/usr/bin/busybox httpd -f -p {STRAY} -h /usr/share/misc\n")
    scene.run(
        f"""
        for client in {" ".join(map(str, CLIENTS))}; do ip -n far address add 192.0.2.$client/24 dev far; done
        for port in {" ".join(map(str, PORTS))}; do ufw allow $port/tcp; done
        ufw --force enable
        systemctl start ssh.service nginx.service {POSTGRES} stray.service docker.service
        tar -C /usr/bin -c busybox | docker import - wiki
        docker run --detach --name wiki --publish {WIKI}:80 wiki /busybox httpd -f -p 80
        """,
        timeout=900,
    )


def reachable(scene):
    """The clients that get through, for each port."""
    lines = scene.output(f"ip netns exec far python3 {FOLDER}/scan.py").splitlines()
    pairs = [tuple(map(int, line.split())) for line in lines]
    return {port: {client for client, reached in pairs if reached == port} for port in PORTS}


def test_the_guide_closes_a_server_and_takes_over_from_ufw(shared_scene):
    scene = shared_scene
    set_up_server(scene)
    changes = {
        "See what is open": {port: set(CLIENTS) for port in PORTS},
        "Protect sshd": {SSH: {ADMIN}},
        "Protect the other services": {DATABASE: {FIRST_APP}, WIKI: {ADMIN}},
        "Close everything else": {STRAY: set()},
        "Add a client": {DATABASE: {FIRST_APP, SECOND_APP}},
        "Remove a client": {DATABASE: {SECOND_APP}},
        "Find out why a client is blocked": {},
        "Review and copy the rules": {},
        "Take over from ufw": {},
    }
    assert [heading for heading, _ in sections()] == list(changes)

    expected, said = {}, {}
    for heading, commands in sections():
        for command in commands:
            done = scene.run(f"cd {FOLDER}; {command}", check=False)
            fails = (heading, " ".join(command.split()[:2])) in FAILING
            assert done.returncode == int(fails), f"{command}\n{done.stdout}{done.stderr}"
            said.setdefault(heading, []).append(done.stdout)
        expected.update(changes[heading])
        assert reachable(scene) == expected, heading

    explained, logged = said["Find out why a client is blocked"]
    assert f"--add --allow 192.0.2.{FIRST_APP}" in explained
    assert any(f"192.0.2.{FIRST_APP}" in line and str(DATABASE) in line for line in logged.splitlines())
    assert "unchanged" in said["Review and copy the rules"][-1]
    assert scene.output("ufw status") == "Status: inactive"
