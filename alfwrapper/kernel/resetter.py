"""Resets the connections at the head of a listener's queue, without ever waiting for one.

A running program may take a connection first, and accept() on a blocking socket then waits until a signal
ends it. The blocking mode is shared with that program, so it must not be changed, and signals are not ours
to use in a program with threads. So for a blocking socket, a child process makes the calls.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from ..errors import Error
from ..files import shipped

if TYPE_CHECKING:
    from subprocess import Popen


def backlog(sock: socket.socket) -> int:
    """How many connections wait to be accepted: a listener's tcpi_unacked."""
    return int.from_bytes(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 28)[24:], "little")


def _reset_first(sock: socket.socket) -> str | None:
    while backlog(sock):
        with suppress(BlockingIOError, ConnectionAbortedError, socket.timeout):
            connection, peer = sock.accept()
            with connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("=ii", 1, 0))
            return str(peer[0])
    return None


class Resetter:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._child: Popen[str] | None = None

    def reset_first(self) -> str | None:
        """Returns the client's address, or None if the queue is empty."""
        fd = self._listener.fileno()
        if not os.get_blocking(fd):
            return _reset_first(self._listener)
        if not self._child:
            from subprocess import PIPE, Popen

            command = [*shipped.python("kernel.resetter"), str(fd)]
            self._child = Popen(command, stdin=PIPE, stdout=PIPE, pass_fds=[fd], text=True, bufsize=1, env={})
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write("\n")
        if not (answer := self._child.stdout.readline()):
            raise Error("the process that clears the listener's queue has ended; try again")
        return answer.strip() or None

    def close(self) -> None:
        if self._child:
            self._child.communicate()


def _interrupt(_: int, frame: object) -> None:
    """Only accept() may be given up. An exception anywhere else could lose the answer."""
    if getattr(frame, "f_code", None) is socket.socket.accept.__code__:
        raise BlockingIOError


def main() -> int:
    """Answers each line of standard input with the address of a client that it has reset."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGALRM, _interrupt)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for _ in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        host = _reset_first(listener)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(host or "", flush=True)
    return 0
