"""Where alfwrapper keeps its own files, and the one way in which it writes them."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from ..errors import Error
from . import ownership

SYSTEM_STATE, SYSTEM_RUNTIME = "/var/lib/alfwrapper", "/run/alfwrapper"


class LaterVersion(Error):
    def __init__(self, path: str, version: object) -> None:
        super().__init__(f"{path}: a later alfwrapper wrote this, in format {version}; upgrade, or move it away")


def _can_write(path: str) -> bool:
    while not os.path.lexists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return os.access(path or ".", os.W_OK, effective_ids=True)


def state_path(name: str, writing: bool = False) -> str:
    """The place of something that must outlast a reboot.

    A user's shell and services must agree on it. So a unit's StateDirectory= serves only for what is there already,
    and in place of a home that cannot be written.
    """
    if os.geteuid() == 0:
        return ownership.require_roots(f"{SYSTEM_STATE}/{name}")
    home = f"{os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')}/alfwrapper/{name}"
    if folder := os.environ.get("STATE_DIRECTORY", "").partition(":")[0]:
        is_only_there = os.path.lexists(f"{folder}/{name}") and not os.path.lexists(home)
        if is_only_there or (writing and not _can_write(home)):
            return f"{folder}/{name}"
    return home


def runtime_path(name: str) -> str:
    """A user's is not in XDG_RUNTIME_DIR, which cron jobs and logins do not agree on."""
    if os.geteuid() == 0:
        return ownership.require_roots(f"{SYSTEM_RUNTIME}/{name}")
    return state_path(name, writing=True)


def make_folder(path: str, mode: int = 0o755) -> None:
    """The umask has no say, since services that run as other users read some of root's files."""
    if path and not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path, mode)
            os.chmod(path, mode)


def open_private(path: str, flags: int = os.O_RDWR | os.O_APPEND) -> int:
    """Creates the file if it is missing."""
    try:
        make_folder(os.path.dirname(path))
        return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        fix = "make that folder writable, and check the free space"
        if os.geteuid() != 0:
            fix = "set STATE_DIRECTORY to a writable folder, or add StateDirectory=%N to the unit"
        raise Error(f"{path}: {error.strerror}; {fix}") from None


def write_whole(path: str, data: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old one. Raises OSError."""
    folder, name = os.path.split(path)
    make_folder(folder)
    draft = os.path.join(folder, f".draft-{name}"[:255])
    with suppress(FileNotFoundError):  # A writer that was killed left it.
        os.unlink(draft)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def write_record(path: str, version: int, fields: dict[str, Any], body: bytes = b"", mode: int = 0o600) -> None:
    """A record is a line of JSON with a version, and perhaps a body below it."""
    write_whole(path, json.dumps({"version": version, **fields}).encode() + b"\n" + body, mode)


def read_record(path: str, version: int) -> tuple[dict[str, Any], bytes]:
    """Its fields and its body. One that is missing or damaged has no fields. Raises LaterVersion."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), open(path, "rb") as file:
        data = file.read()
        fields, end = json.JSONDecoder().raw_decode(data[: 1 << 20].decode("latin-1"))
        if (found := fields.pop("version")) > version:
            raise LaterVersion(path, found)
        return fields, data[end + 1 :]
    return {}, b""
