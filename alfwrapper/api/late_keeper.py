"""Signed knocks for a TCP service also arrive on its UDP port. So the keeper can start only after bind()."""

from __future__ import annotations

import errno
import os
import socket
import threading
import time
from contextlib import suppress

from ..bpf import backends
from ..bpf.kernel_filter import KernelFilter
from ..control.apply import locked
from ..enforce import keeper, metadata
from ..errors import Error
from ..kernel import sockets
from .calls import log, quietly

_FIRST_WAIT, _LONGEST_WAIT = 0.005, 0.2


def plain_copy(fd: int, kind: int) -> socket.socket:
    """With SOCK_NONBLOCK, Python leaves the shared blocking mode alone, even after socket.setdefaulttimeout()."""
    return socket.socket(type=kind | socket.SOCK_NONBLOCK, fileno=os.dup(fd))


class LateKeeper:
    """Until the keeper runs, the filter already drops what it should, but knocks in datagrams go unheard."""

    def __init__(self, loaded: KernelFilter, fd: int) -> None:
        self._backend, self._loaded = backends.for_stock_rules(), loaded
        self._fd, self._inode = fd, os.fstat(fd).st_ino  # A copy would keep the socket open after the caller closed it.
        self._pid, self._is_done = os.getpid(), threading.Event()
        self.failure = ""
        threading.Thread(target=self._run, name="alfwrapper", daemon=True).start()

    def _bound_copy(self) -> socket.socket | None:
        """None while the socket has no port. Raises OSError once it is closed."""
        if os.fstat(self._fd).st_ino != self._inode:
            raise OSError(errno.EBADF, "the descriptor is now another file's")
        sock = plain_copy(self._fd, socket.SOCK_STREAM)
        if sock.getsockname()[1]:
            return sock
        sock.close()
        return None

    def _start(self, sock: socket.socket) -> None:
        try:
            with quietly(), locked():
                if keeper.is_missing(self._loaded):  # A reload also starts one.
                    known, served = metadata.read(self._loaded), [sockets.endpoint(sock)]
                    if starter := keeper.prepare(self._backend, self._loaded, known, served, [sock]):
                        starter.start()
        except Error as error:
            self.failure = str(error)
            log.error("%s", error)

    def _run(self) -> None:
        wait = _FIRST_WAIT
        try:
            with suppress(OSError):
                while (sock := self._bound_copy()) is None:
                    time.sleep(wait)
                    wait = min(2 * wait, _LONGEST_WAIT)
                with sock:
                    self._start(sock)
        finally:
            self._is_done.set()

    @property
    def is_waiting(self) -> bool:
        return os.getpid() == self._pid and not self._is_done.is_set()

    def wait(self) -> None:
        """If the socket is bound, return only after the keeper has started or failed to."""
        with suppress(OSError):
            if self.is_waiting and (sock := self._bound_copy()):
                sock.close()
                self._is_done.wait()
