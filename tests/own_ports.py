"""Starts and commands own_ports_service.py."""

import contextlib
import json
import socket
import subprocess
import threading

from lab import PYTHON, ROOT, client, inside


class Program:
    def __init__(self, lab, *words, cgroup=None, wrapper=(), **how):
        """With `words`, alfwrapper starts it. With `cgroup`, it starts in there."""
        script = lab.write("service.py", (ROOT / "tests/own_ports_service.py").read_text())
        command = [*wrapper, PYTHON, "-IS", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        before = inside(cgroup) if cgroup else []
        if words:
            self.process = lab.spawn(*words, "--", *command, before=before, **pipes, **how)
        else:
            self.process = lab.popen([*before, *command], **pipes)
        first = self.process.stdout.readline()
        assert first, self.process.stderr.read()
        self.pid = json.loads(first)

    def __call__(self, code):
        print(code, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def listen(self, *ports, kinds=("tcp", "udp")):
        assert [self(f"listen({kind!r}, {port})") for port in ports for kind in kinds].count(None) == len(ports) * len(
            kinds
        )
        return self

    def ask(self, how, host, port, wait=5):
        return self(f"ask({how!r}, {host!r}, {port}, {wait})")

    def end(self):
        """Gives what alfwrapper said."""
        return self.process.communicate(timeout=30)[1]


def upstream(lab, port):
    """An echo server outside any filter, on TCP and UDP, for every local address."""
    stream = lab.enter_context(socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True))
    lab.callback(stream.shutdown, socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                with stream.accept()[0] as connection:
                    connection.sendall(connection.recv(100))

    def answer(sock):
        with contextlib.suppress(OSError):
            while True:
                sock.sendto(*sock.recvfrom(100))

    threading.Thread(target=accept, daemon=True).start()
    for host in ("127.0.0.1", "127.0.0.5", "127.0.0.6", "2001:db8::5", "2001:db8::6"):
        sock = lab.enter_context(client(host, udp=True, source_port=port))
        sock.settimeout(30)
        threading.Thread(target=answer, args=[sock], daemon=True).start()
