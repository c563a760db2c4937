"""Header= and HeaderFile=, and keeping a feed's secrets out of what we say about it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ...errors import Error
from ...files import text

_MAX_FILE = 64 << 10
_SHORTEST_SECRET = 6
HARMLESS = ("accept", "accept-encoding", "accept-language", "user-agent")


def parse(line: str) -> tuple[str, str]:
    """The name and the value. The ValueError never quotes the line."""
    name, _, value = (part.strip() for part in line.partition(":"))
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or not value:
        raise ValueError("write NAME: VALUE, like Authorization: Bearer TOKEN")
    if not re.fullmatch(r"[\t -~]+", value):
        raise ValueError("the value has a character that is not printable ASCII; type it again")
    if re.search(r"\s#", value):
        raise ValueError("the # could be a comment or a part of the value; give a comment a line of its own")
    return name, value


def read_file(path: str) -> list[tuple[str, str]]:
    data = text.read_bytes(path, _MAX_FILE, "a file of headers")
    if len(data) > _MAX_FILE:
        raise Error(f"{path}: over 64 KiB; give a file with a NAME: VALUE on each line")
    found = []
    for number, line in enumerate(map(str.strip, text.decode(data).splitlines()), 1):
        try:
            if line and not line.startswith(("#", ";")):
                found.append(parse(line))
        except ValueError as error:
            raise Error(f"{path}:{number}: {error}") from None
    if not found:
        raise Error(f"{path}:1: no headers; add a line like Authorization: Bearer TOKEN")
    if os.stat(path).st_mode & 0o006:
        raise Error(f"{path}: every user can read or change these headers; run `chmod 600` on it")
    return found


def hide(message: str, secrets: Iterable[str]) -> str:
    """A server may echo a secret, and a message may quote the start of that. So every piece of one is hidden."""
    size = _SHORTEST_SECRET
    pieces = {secret[at : at + size] for secret in secrets for at in range(len(secret) - size + 1)}
    hidden = {at + step for at in range(len(message)) if message[at : at + size] in pieces for step in range(size)}
    return "".join("*" if at in hidden else character for at, character in enumerate(message))
