"""How the files that rules name are read, and how a later change to them is noticed."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..files import ownership

if TYPE_CHECKING:
    from ..addresses.lists import AddressList
    from ..knock.keys import Key

UNREADABLE = "unreadable"  # The stamp of a file that is missing, or cannot be read.
_MAX_STAMPED_BYTES = 256 << 20  # No larger file can be loaded.


def is_stream(path: str) -> bool:
    """Whether it can be read only once, or is another file for each process, as /dev/stdin is."""
    if os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdin", "/proc/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def stamp_of(path: str) -> str:
    """A digest of the content, so that downloading the same feed again is no change."""
    from hashlib import sha256

    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_STAMPED_BYTES:
            digest = sha256()
            with open(path, "rb", opener=ownership.opener) as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            return digest.hexdigest()[:32]
    return UNREADABLE


def list_identity(path: str, how: dict[str, Any]) -> tuple[str, str, str]:
    """One file gives different lists under different Select= and Match= lines."""
    return os.path.abspath(path), how.get("select", ""), how.get("match", "")


class FileReader:
    """Reads each file as it is now, and fails if it is broken."""

    def __init__(self) -> None:
        self.stamps: dict[str, Any] = {}  # By path: what tells later whether the file has changed.
        self.problems: list[str] = []  # What a more forgiving reader has put up with.
        self.lists: dict[tuple[str, str, str], AddressList | None] = {}  # By identity. None if it was broken.

    def stamp(self, path: str) -> None:
        """Call it before reading the file, so that a change during the reading counts as a later one."""
        if os.path.abspath(path) not in self.stamps and not is_stream(path):
            self.stamps[os.path.abspath(path)] = stamp_of(path)

    def read_list(self, path: str, limit: int, **how: Any) -> AddressList:
        from ..addresses.lists import read_list

        self.stamp(path)
        self.lists[list_identity(path, how)] = None
        entries = self.lists[list_identity(path, how)] = read_list(path, limit, **how)
        return entries

    def read_key(self, path: str) -> Key | None:
        """None leaves the key out. The port stays closed to those who have not knocked."""
        from ..knock import keys

        self.stamp(path)
        return keys.read(path)
