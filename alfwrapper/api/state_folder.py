"""A place for locks and records, also in a program that has dropped its privileges and has no home."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..enforce import files

_temporary: dict[tuple[int, int], str] = {}  # By process and user.
_lock = threading.Lock()


def _is_writable(folder: str) -> bool:
    with suppress(OSError):
        os.makedirs(folder, 0o755, exist_ok=True)
    return os.access(folder, os.W_OK, effective_ids=True)


def _remove(pid: int, folder: str) -> None:
    if os.getpid() == pid:  # A fork inherits this call.
        shutil.rmtree(folder, ignore_errors=True)


def _stand_in() -> str:
    if os.geteuid() == 0 or _is_writable(files.lasting_folder()):
        return ""
    key = os.getpid(), os.geteuid()
    with _lock:
        if not os.path.isdir(_temporary.get(key, "")):  # Old files in /tmp get cleaned up.
            _temporary[key] = tempfile.mkdtemp(prefix="alfwrapper-")
            atexit.register(_remove, os.getpid(), _temporary[key])
        return _temporary[key]


@contextmanager
def writable() -> Iterator[None]:
    token = files.STAND_IN.set(_stand_in())
    try:
        yield
    finally:
        files.STAND_IN.reset(token)
