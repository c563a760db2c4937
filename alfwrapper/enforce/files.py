"""The few files beside the kernel's state: locks, and the folder for what outlasts a filter."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..bpf.kernel_filter import KernelFilter
from ..errors import Error
from ..files import ownership

# Set by the Python interface, for a process that can write to no state folder.
STAND_IN: ContextVar[str] = ContextVar("state folder", default="")


def lasting_folder() -> str:
    if os.geteuid() == 0:
        return "/var/lib/alfwrapper"
    if STAND_IN.get():
        return STAND_IN.get()
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.environ.get("STATE_DIRECTORY", "").partition(":")[0] or f"{home}/alfwrapper"


def _lock_folder() -> str:
    """Not XDG_RUNTIME_DIR, which a user's cron jobs and logins do not agree on."""
    return "/run/alfwrapper" if os.geteuid() == 0 else lasting_folder()


def open_private(folder: str, name: str) -> int:
    try:
        os.makedirs(folder, 0o755, exist_ok=True)
        fd = os.open(f"{folder}/{name}", os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        fix = (
            "make that folder writable"
            if os.geteuid() == 0
            else "set STATE_DIRECTORY to a writable folder, or add StateDirectory=%N to the unit"
        )
        raise Error(f"{folder}/{name}: {error.strerror}; {fix}") from None
    try:
        ownership.require_roots(f"{folder}/{name}")  # Only now, since until it existed anyone may have made it.
    except Error:
        os.close(fd)
        raise
    return fd


def _file_name(loaded: KernelFilter, purpose: str) -> str:
    """A filter that replaces another takes over its name, and so its locks. Only a watcher belongs to one filter."""
    name = loaded.id if purpose == "watch" else loaded.label.name
    return f"{loaded.owner}-{name}.{purpose}".replace("/", "_")


def note_path(loaded: KernelFilter, purpose: str) -> str:
    """Where to keep a note on a running filter. The folder exists once the filter has been locked."""
    return f"{_lock_folder()}/{_file_name(loaded, purpose)}"


@contextmanager
def locked(loaded: KernelFilter, purpose: str = "write", busy: str = "") -> Iterator[None]:
    """Waits for its turn, or fails with the message `busy`. The lock ends with the process."""
    fd = open_private(_lock_folder(), _file_name(loaded, purpose))
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise Error(busy) from None
        yield
    finally:
        os.close(fd)


def write_whole(path: str, data: bytes) -> None:
    """Replace a private file in one step, so that a crash or a full disk leaves the old one. Raises OSError."""
    import tempfile

    fd, draft = tempfile.mkstemp(prefix=".draft-", dir=os.path.dirname(path))
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
