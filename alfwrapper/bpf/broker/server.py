"""Accepts clients. It reads from none of them, so none can hold it up."""

from __future__ import annotations

import os
import signal
import socket
import struct
from contextlib import suppress
from typing import NoReturn

from .session import Session, Settings

_SESSIONS_PER_USER = 16
_TIME_PER_SESSION = 100


def _close(channel: socket.socket) -> None:
    """A client may have queued a lingering socket, whose close would wait. A signal ends that wait."""
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    channel.close()
    signal.setitimer(signal.ITIMER_REAL, 0)


def _session(channel: socket.socket, uid: int, settings: Settings) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TIME_PER_SESSION)
        Session(channel, uid, settings).serve()
    finally:
        os._exit(0)


def serve(listener: socket.socket, settings: Settings) -> NoReturn:
    listener.setblocking(True)
    signal.signal(signal.SIGALRM, lambda *_: None)
    sessions: dict[int, int] = {}
    while True:
        channel, _ = listener.accept()
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                sessions.pop(pid, None)
        _, uid, _ = struct.unpack("=iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if list(sessions.values()).count(uid) < _SESSIONS_PER_USER:
            with suppress(OSError):
                if not (pid := os.fork()):
                    listener.close()
                    _session(channel, uid, settings)
                sessions[pid] = uid
        _close(channel)
