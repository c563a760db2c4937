"""Hands the sockets to the program, and nothing else of ours."""

from __future__ import annotations

import fcntl
import os
import signal
from typing import NoReturn

from ...errors import Error
from ...kernel import libc, privileges
from ...kernel.listening import FIRST_FD


def _find(name: str) -> str:
    places = [name] if "/" in name else [os.path.join(folder, name) for folder in os.get_exec_path()]
    files = [place for place in places if name and os.path.isfile(place)]
    for place in files:
        if os.access(place, os.X_OK):
            return place
    raise Error(
        f"{name}: not executable; run `chmod +x` on it" if files else f"{name!r}: no such program; give its path"
    )


def _first_environment() -> dict[bytes, bytes]:
    """Python may have added LC_CTYPE."""
    environment = dict(os.environb)
    try:
        with open("/proc/self/environ", "rb") as file:
            first = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
    except OSError:
        return environment
    environment.pop(b"LC_CTYPE", None)
    if first:
        environment[b"LC_CTYPE"] = first[0].partition(b"=")[2]
    return environment


class Launch:
    """The constructor checks the program and the user, before anything is opened."""

    def __init__(self, arguments: list[str], user: str | None) -> None:
        self._arguments, self._path = arguments, _find(arguments[0])
        self.environment = _first_environment()
        # While SIGCHLD is ignored, no child's exit status can be read. The program gets the setting back.
        self._ignores_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        self._identity = None
        if user is not None:
            account = privileges.find_user(user)
            if os.geteuid() == 0:
                self._identity = (account.pw_uid, account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid))
            elif account.pw_uid != os.geteuid():
                raise Error(f"--user {user}: only root can become another user; leave the flag out")
            self.set(USER=account.pw_name, LOGNAME=account.pw_name, HOME=account.pw_dir)

    def set(self, **variables: str) -> None:
        self.environment.update({name.encode(): os.fsencode(value) for name, value in variables.items()})

    def drop_privileges(self, unwanted: int = -1) -> None:
        """Without --user, root stays root, as under systemd without User=."""
        if self._identity:
            try:
                privileges.become(*self._identity)
            except OSError as error:
                raise Error(f"--user: {error.strerror}; this needs CAP_SETUID and CAP_SETGID") from None
        if os.geteuid() != 0:
            privileges.give_up(-1 if self._identity else unwanted)

    def with_sockets(self, fds: list[int], names: list[str]) -> NoReturn:
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FIRST_FD + len(fds)) for fd in fds]
        for place, copy in enumerate(copies, FIRST_FD):
            os.dup2(copy, place)
        self.set(LISTEN_FDS=str(len(fds)), LISTEN_PID=str(os.getpid()), LISTEN_FDNAMES=":".join(names))
        self.environment.pop(b"LISTEN_PIDFDID", None)
        self.execute(len(fds))

    def on_connection(self, fd: int) -> NoReturn:
        for standard in (0, 1):
            os.dup2(fd, standard)
        os.set_blocking(0, True)
        self.environment = {name: value for name, value in self.environment.items() if not name.startswith(b"LISTEN_")}
        self.execute(0)

    def execute(self, kept: int) -> NoReturn:
        """`kept` descriptors from 3 up stay open."""
        try:
            libc.syscall("close_range", FIRST_FD + kept, 2**32 - 1, 0)
        except OSError:  # A system call filter may not know it.
            os.closerange(FIRST_FD + kept, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        if self._ignores_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            os.execve(self._path, self._arguments, self.environment)
        except OSError as error:
            fix = "check its first line, and that the user may run it"
            raise Error(f"{self._path}: {error.strerror}; {fix}") from None
