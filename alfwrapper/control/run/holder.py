"""Where no guard can be had, a process keeps the program's addresses taken. Binding one again then fails."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from ...errors import Error
from ...files import shipped
from ...kernel import privileges

_RLIMIT_LOCKS = 10  # Linux ignores this limit, and children inherit it, so it can tell the program's descendants.
_DETACHING_SECONDS = 10  # A program that ends so soon may have gone into the background.


def start(held: list[socket.socket]) -> None:
    """For the program that this process is about to become."""
    import subprocess

    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    mark = (-os.getpid()) % (hard if hard > 0 else 1 << 62)
    command = [*shipped.python("control.run.holder"), str(os.getpid()), str(mark)]
    with suppress(OSError):
        quiet, fds = subprocess.DEVNULL, [sock.fileno() for sock in held]
        if not subprocess.call(command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=fds, cwd="/", env={}):
            resource.setrlimit(_RLIMIT_LOCKS, (min(mark, hard % 2**64), hard))
            return
    fix = "let it fork (in a unit, raise TasksMax=), or run this as root with a writable cgroup v2"
    raise Error(f"the program could bind its port again without a filter, and no process starts to prevent it; {fix}")


def _descendants(mark: str) -> set[int]:
    """A process can fork and end while this looks, so it looks until no new one appears."""
    found, seen = set(), set[str]()
    while fresh := set(filter(str.isdigit, os.listdir("/proc"))) - seen:
        seen |= fresh
        for pid in fresh:
            with suppress(OSError), open(f"/proc/{pid}/limits") as file:
                if any(line.split()[:4] == ["Max", "file", "locks", mark] for line in file):
                    found.add(int(pid))
    return found


def main() -> None:
    program, mark = int(sys.argv[1]), sys.argv[2]
    os.close(os.pidfd_open(program))  # If this is forbidden, start() must hear of it.
    if os.fork():  # So the program has no child of ours.
        return
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with the program, which gets the signal too.
    privileges.give_up()
    deadline, alive, ended = time.monotonic() + _DETACHING_SECONDS, {program}, set[int]()
    while alive:
        for pid in alive:
            with suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb", 0) as process:
                select.select([process], [], [])
        ended |= alive
        alive = _descendants(mark) - ended if time.monotonic() < deadline else set()
