"""The recipes that need no systemd. tests/guest/test_guest_services.py runs the others."""

import shlex
import subprocess

import pytest
from lab import connect, dropped, eventually, sh
from recipes import recipe

PROGRAMS = {
    "hello.py": "def app(environ, start):\n    start('200 OK', [])\n    return [environ['REMOTE_ADDR'].encode()]\n",
    "server.js": "require('http').createServer((q, r) => r.end(q.socket.remoteAddress)).listen(8000)\n",
}


@pytest.mark.parametrize("title", ["gunicorn", "A Node or Go server"])
def test_recipe_serves_the_allowed_client_by_its_own_address(lab, title):
    for name, text in PROGRAMS.items():
        lab.write(name, text)
    allowed, denied = lab.neighbour("veth0", 1), lab.neighbour("veth1", 2)
    server = lab.spawn(*shlex.split(recipe(title))[1:], stdout=subprocess.DEVNULL)
    lab.callback(server.wait, 60)
    lab.callback(server.terminate)  # So that it ends its workers too.
    eventually(lambda: server.poll() is not None or sh("ss -Hltn sport = :8000"), 120)
    assert server.poll() is None, server.stderr.read()
    with allowed.entered(), connect("10.1.0.2", 8000, "10.1.0.1") as sock:
        sock.settimeout(60)
        sock.send(b"GET / HTTP/1.0\r\n\r\n")
        assert sock.makefile().read().endswith("10.1.0.2")
    with denied.entered():
        assert dropped("10.2.0.2", 8000, to="10.2.0.1")
