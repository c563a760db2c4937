"""A program per connection."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

from ...addresses.prefixes import parse_address
from ...errors import Error, say
from ...kernel import privileges
from .launch import Launch

MAX_CHILDREN = 256


def serve_one(launch: Launch, connection: socket.socket) -> NoReturn:
    host, port = connection.getpeername()[:2]
    launch.set(REMOTE_ADDR=str(parse_address(host)), REMOTE_PORT=str(port))
    launch.on_connection(connection.fileno())


def _child(launch: Launch, connection: socket.socket) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        serve_one(launch, connection)
    except Error as error:
        say(str(error))
    finally:
        os._exit(2)


def serve(launch: Launch, listeners: list[socket.socket]) -> NoReturn:
    """At the limit, new clients wait in the backlog."""
    privileges.hide_memory()  # It has held the keys, and the programs run as the same user.
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    by_fd = {sock.fileno(): sock for sock in listeners}
    for fd in by_fd:
        os.set_blocking(fd, False)
    children: set[int] = set()
    while True:
        poller = select.poll()
        for fd in [woken, *by_fd] if len(children) < MAX_CHILDREN else [woken]:
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll():
            try:
                if fd == woken:
                    os.read(woken, 4096)
                    continue
                with by_fd[fd].accept()[0] as connection:
                    children.add(os.fork() or _child(launch, connection))
            except OSError:
                time.sleep(0.01)  # Out of processes or descriptors, or the client has gone.
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                children.discard(pid)
