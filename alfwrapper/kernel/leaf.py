"""A cgroup of its own for a program that `run` starts, which is removed when the program's last process ends."""

from __future__ import annotations

import errno
import os
import select
import signal
from contextlib import suppress

from ..errors import Error
from . import cgroups, privileges

PREFIX = "alfwrapper-run-"
_DAC_OVERRIDE = 1 << 1


def is_unused(path: str) -> bool:
    """Whether a cgroup is one that `run` made, before or after its program."""
    return os.path.basename(path).startswith(PREFIX) and not cgroups.is_populated(path)


def _remove_when_empty(path: str, entered: int) -> None:
    """The program takes our place by exec, so this runs in a process that stays outside."""
    os.setsid()
    os.chdir("/")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with the program, which gets the signal too.
    os.closerange(0, entered)
    os.closerange(entered + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    privileges.give_up(~_DAC_OVERRIDE if os.geteuid() == 0 else -1)
    os.read(entered, 1)
    events, poller = os.open(f"{path}/cgroup.events", os.O_RDONLY), select.poll()
    poller.register(events, select.POLLPRI)
    while b"populated 1" in os.pread(events, 256, 0):
        poller.poll()
    cgroups.remove(path)


def _remove_abandoned(parent: str) -> None:
    """Those whose remover was killed. A cgroup's name has the PID of the process that made it."""
    for name in os.listdir(parent):
        if name.startswith(PREFIX) and not os.path.exists(f"/proc/{name[len(PREFIX) :].partition('-')[0]}"):
            with suppress(OSError):
                if os.stat(path := f"{parent}/{name}").st_uid == os.geteuid() and not cgroups.is_populated(path):
                    cgroups.remove(path)


class Leaf:
    """Make it early: the process that removes it is a fork, and keeps whatever is in memory by then."""

    def __init__(self) -> None:
        parent = cgroups.path_of(os.getpid())
        self.path = f"{parent}/{PREFIX}{os.getpid()}-{os.urandom(2).hex()}"
        try:
            os.mkdir(self.path)
            os.chmod(self.path, 0o755)
        except OSError as error:
            fix = "in a unit, set Delegate=yes, or use alfwrapper@.service instead (see alfwrapper.rules(5))"
            if error.errno == errno.EROFS:
                fix = "mount cgroup v2 writable; in a unit, use alfwrapper@.service instead (see alfwrapper.rules(5))"
            raise Error(f"cannot make a cgroup in {parent}: {error.strerror}; {fix}") from None
        _remove_abandoned(parent)
        entered, self._entering = os.pipe()
        try:
            if not (between := os.fork()):  # Through a second fork, so that the program has no child of ours.
                try:
                    if not os.fork():
                        _remove_when_empty(self.path, entered)
                finally:
                    os._exit(0)
        except OSError:
            self.discard()
            raise
        os.close(entered)
        with suppress(ChildProcessError):  # SIGCHLD may be ignored.
            os.waitpid(between, 0)

    def enter(self) -> None:
        """The sockets that this process and its children create from now on belong to the cgroup."""
        try:
            cgroups.move(os.getpid(), self.path)
        except OSError as error:
            raise Error(f"cannot move into the cgroup {self.path}: {error.strerror}; see `alfwrapper doctor`") from None
        self._release()

    def discard(self) -> None:
        cgroups.remove(self.path)
        self._release()

    def _release(self) -> None:
        if self._entering >= 0:
            os.close(self._entering)
            self._entering = -1
