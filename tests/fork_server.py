"""Imports alfwrapper once, and then forks a process for each command that forking_lab.py asks for."""

import contextlib
import ctypes
import gc
import json
import os
import socket
import sqlite3  # noqa: F401  Most commands import it on their way.
import sys
import threading
from typing import NoReturn, Optional

from alfwrapper import cli

MAX_REQUEST = 1 << 17
_libc = ctypes.CDLL(None)


def serve(channel: socket.socket) -> Optional[tuple[dict, list[int]]]:
    """Returns an order in each new process, and None in the server when the tests are over."""
    while True:
        request, fds, _, _ = socket.recv_fds(channel, MAX_REQUEST, 4)
        if not request:
            return None
        order = json.loads(request)
        if "reap" in order:
            answer = os.waitstatus_to_exitcode(os.waitpid(order["reap"], 0)[1])
        elif not (answer := os.fork()):
            return order, fds
        for fd in fds:
            os.close(fd)
        channel.send(b"%d" % answer)


def take_place(order: dict, fds: list[int]) -> None:
    """Moves to where the command would be if the test had started it."""
    network, *standard = fds
    assert _libc.setns(network, 0) == 0
    if order["cgroup"]:
        with open(f"{order['cgroup']}/cgroup.procs", "w") as file:
            file.write("0")
    os.chdir(order["cwd"])
    os.environ.update(order["env"])
    for number, (fd, name) in enumerate(zip(standard, ("stdin", "stdout", "stderr"))):
        os.dup2(fd, number)
        old, mode, buffering = getattr(sys, name), "w" if number else "r", 1 if name == "stderr" else -1
        setattr(sys, name, open(number, mode, buffering, old.encoding, old.errors, "\n", closefd=False))  # noqa: SIM115
    for fd in fds:
        os.close(fd)


def run(order: dict) -> int:
    if not order["wrapper"]:
        sys.argv[1:] = order["words"]
        return cli.main()
    script, *sys.argv[1:] = order["wrapper"]
    try:
        exec(script, {"__name__": "__main__"})
    except SystemExit as leaving:
        return leaving.code
    return 0


def end(status: int) -> NoReturn:
    """Freeing every module is slow after a fork. So Python's own way out is left to what only it does right."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
        if threading.active_count() == 1:
            os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    for verb in ("", *cli.VERBS):
        cli.parser_for(verb)
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        job = serve(channel)
    if job:
        take_place(*job)
        end(run(job[0]))
