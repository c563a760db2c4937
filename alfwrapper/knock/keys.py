"""Key files for signed knocks. The knock client uses this on any system."""

from __future__ import annotations

import os
import re
from hashlib import blake2s
from typing import NamedTuple

from ..errors import Error
from ..files import ownership
from ..files.text import decode

_FORMAT = "alfwrapper-key-"


class Key(NamedTuple):
    name: str
    secret: bytes

    @property
    def id(self) -> int:
        return int.from_bytes(blake2s(b"alfwrapper key id", key=self.secret, digest_size=4).digest(), "big")

    def __repr__(self) -> str:
        return f"Key({self.name!r})"


def _named(path: str, secret: bytes) -> Key:
    return Key(os.path.splitext(os.path.basename(path))[0], secret)


def generate(path: str) -> Key:
    key = _named(path, os.urandom(32))
    try:
        os.makedirs(os.path.dirname(path) or ".", 0o755, exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Error(f"{path}: exists, and a key is never overwritten; pick another name") from None
    except OSError as error:
        raise Error(f"{path}: {error.strerror}; pick a place that you can write") from None
    try:
        with open(fd, "w", newline="\n") as file:
            file.write(f"{_FORMAT}1 {key.secret.hex()}\n")
            file.flush()
            os.fsync(fd)
    except OSError:
        os.unlink(path)
        raise
    return key


def read(path: str) -> Key:
    try:
        with open(path, "rb", opener=ownership.opener) as file:
            mode, data = os.fstat(file.fileno()).st_mode, file.read(1 << 16) or b""
    except OSError as error:
        raise Error(f"{path}: {error.strerror}; give a key file that you can read, from `alfwrapper keygen`") from None
    # Neither the format's name nor a hex digit can start a comment, or has a letter case that matters.
    fields = " ".join(re.split("[#;]", line)[0] for line in decode(data).lower().splitlines()).split()
    if not fields or not fields[0].startswith(_FORMAT):
        raise Error(f"{path}:1: not a key file; make one with `alfwrapper keygen`")
    if fields[0] != f"{_FORMAT}1":
        raise Error(f"{path}:1: this key's format is unknown here; upgrade alfwrapper")
    if len(fields) != 2 or not re.fullmatch("[0-9a-f]{64}", fields[1]):
        raise Error(f"{path}:1: the key is damaged: it is one line with 64 hex digits; copy the file again")
    if os.name == "posix" and mode & 0o077:
        raise Error(f"{path}: others can read or change this key; run `chmod 600` on it")
    return _named(path, bytes.fromhex(fields[1]))
