"""A lab whose commands do not each import alfwrapper again, which is most of what a command costs.

They are forked from a process that has imported it. Each is still a process of its own, with real arguments, streams
and exit status. The first use of each verb starts a new Python, as does any command with another user, environment,
passed socket, or wrapper that forkable() did not make.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import threading
from pathlib import Path
from typing import Optional

from lab import PYTHON, ROOT, Lab, environment, inside

_COMMAND = [PYTHON, "-m", "alfwrapper"]
_MAX_WORDS = 10_000  # In characters, so that an order fits one message.
_forkable_scripts = set()


def forkable(script: str) -> list[str]:
    """A command prefix for a script that replaces attributes of alfwrapper's modules, and then calls cli.main().

    Those modules may have been imported already, so it must replace what is looked up at each call.
    """
    _forkable_scripts.add(script)
    return [PYTHON, "-c", script]


class ForkServer(contextlib.ExitStack):
    def __init__(self, product: Path) -> None:
        super().__init__()
        self.environment, self.verbs_seen, self._lock = environment(product), set(), threading.Lock()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [PYTHON, ROOT / "tests/fork_server.py", str(theirs.fileno())]
            self.enter_context(subprocess.Popen(command, env=self.environment, pass_fds=[theirs.fileno()]))
        self.enter_context(self._channel)

    def ask(self, fds: tuple[int, ...] = (), **order: object) -> int:
        with self._lock:
            socket.send_fds(self._channel, [json.dumps(order).encode()], fds)
            return int(self._channel.recv(20))


class Forked(subprocess.Popen):
    """Popen makes the pipes, and the server makes the process."""

    def __init__(self, server: ForkServer, words: list[str], order: dict, **how: object) -> None:
        self._server, self._order = server, order
        super().__init__(words, **how)

    def _execute_child(self, words, _executable, _preexec, _close, _passed, cwd, env, _info, _flags, _shell, *rest):
        pipes = rest[:6]
        standard = [number if fd == -1 else fd for number, fd in enumerate((pipes[0], pipes[3], pipes[5]))]
        with open("/proc/thread-self/ns/net") as network:
            fds = (network.fileno(), *standard)
            self.pid = self._server.ask(fds, words=words, cwd=str(cwd), env=env, **self._order)
        self._close_pipe_fds(*pipes)

    def wait(self, timeout: Optional[float] = None) -> int:
        if self.returncode is None:
            with open(os.pidfd_open(self.pid), "rb", buffering=0) as handle:
                (ending := select.poll()).register(handle, select.POLLIN)
                if not ending.poll(None if timeout is None else max(0, timeout) * 1000):
                    raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._server.ask(reap=self.pid)
        return self.returncode

    def poll(self) -> Optional[int]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode


class ForkingLab(Lab):
    def __init__(self, product: Path, server: ForkServer) -> None:
        super().__init__(product)
        self._server = server

    def _process(self, command: list[str], **how: object) -> subprocess.Popen:
        cgroup = command[3] if command[:3] == inside(None)[:3] else None
        rest = command[4:] if cgroup else command
        wrapper = []
        if rest[:2] == [PYTHON, "-c"] and rest[2] in _forkable_scripts:
            wrapper, rest = rest[2:], rest[rest.index(PYTHON, 1) :]
        words, env = rest[3:], {name: str(value) for name, value in how["env"].items()}
        is_plain = (
            rest[:3] == _COMMAND
            and 0 < sum(map(len, words)) < _MAX_WORDS
            and {name: value for name, value in env.items() if name != "SSL_CERT_FILE"} == self._server.environment
            and {name for name, value in how.items() if value} <= {"cwd", "env", "text", "stdin", "stdout", "stderr"}
        )
        if is_plain and words[0] in self._server.verbs_seen:
            return Forked(self._server, words, {"cgroup": cgroup, "wrapper": wrapper}, **{**how, "env": env})
        if is_plain:
            self._server.verbs_seen.add(words[0])
        return super()._process(command, **how)
