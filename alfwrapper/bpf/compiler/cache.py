"""Compiled filters, kept by content. This is code that root runs, so only root's files are trusted."""

from __future__ import annotations

import os
import time
from _blake2 import blake2b  # The same as hashlib's, which would load OpenSSL at every start.
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ... import __version__
from ...files import storage

_MAX_FILES = 256
_DRAFT_SECONDS = 60  # An older draft was left by a writer that was killed.


@cache
def _toolchain() -> bytes:
    """Covers the files of ours that decide how a source is compiled."""
    digest = blake2b(f"{__version__} {os.uname().machine}".encode())
    for name in ("child.py", "driver.py", "headers.py", "../linker.py"):
        with open(os.path.join(os.path.dirname(__file__), name), "rb") as file:
            digest.update(file.read())
    return digest.digest()


def key(text: str) -> str:
    return blake2b(_toolchain() + text.encode(), digest_size=20).hexdigest()


def _seal(name: str, content: bytes) -> bytes:
    return blake2b(name.encode() + content, digest_size=16).digest()


class Cache(NamedTuple):
    """A cache that cannot be used only costs a compile."""

    folder: str
    owner: int

    def _trusted(self, found: os.stat_result) -> bool:
        return found.st_uid == self.owner and not found.st_mode & 0o022

    def read(self, name: str) -> bytes | None:
        with suppress(OSError), open(os.open(f"{self.folder}/{name}", os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if self._trusted(os.stat(self.folder)) and self._trusted(os.fstat(file.fileno())):
                seal, content = file.read(16), file.read()
                if seal == _seal(name, content):
                    return content
        return None

    def write(self, name: str, content: bytes, public: bool) -> None:
        """A user's own filter may hold secrets, so only the shipped ones are public."""
        if os.geteuid() != self.owner:
            return
        with suppress(OSError):
            storage.make_folder(self.folder)
            if self._trusted(os.stat(self.folder)):
                mode = 0o644 if public else 0o600
                self._prune(mode)  # First, because that may be what makes room on a full disk.
                storage.write_whole(f"{self.folder}/{name}", _seal(name, content) + content, mode)

    def _prune(self, mode: int) -> None:
        """Remove abandoned drafts, and enough of the oldest files with this mode to leave room for one more.

        So users' own filters, however many, never push out the stock ones.
        """
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):  # Another process may be pruning too.
                if not entry.is_file(follow_symlinks=False):
                    continue
                if not entry.name.startswith("."):
                    if entry.stat().st_mode & 0o777 == mode:
                        files.append((entry.stat().st_mtime, entry.path))
                elif entry.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                    os.unlink(entry.path)
        for _, path in sorted(files)[: 1 - _MAX_FILES]:
            with suppress(FileNotFoundError):
                os.unlink(path)


SYSTEM = Cache("/var/cache/alfwrapper", 0)
