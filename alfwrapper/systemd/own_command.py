"""How a unit calls this alfwrapper, and whether root can trust it."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator

from .. import shipped
from ..errors import Error

PACKAGED = "/usr/bin/alfwrapper"


def quote(word: str) -> str:
    """One word of an Exec line."""
    if not word.isprintable():
        raise Error(f"{word}: a unit cannot hold control characters; rename it")
    word = word.replace("%", "%%").replace("$", "$$")
    if word.isascii() and all(c.isalnum() or c in "/_.@:=-%" for c in word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _way_down(path: str, depth: int = 0) -> Iterator[str]:
    """Every file and folder that decides what a path leads to."""
    yield path
    if os.path.islink(path) and depth < 40:
        yield from _way_down(os.path.join(os.path.dirname(path), os.readlink(path)), depth + 1)
    if (above := os.path.dirname(path.rstrip("/"))) not in ("", path):
        yield from _way_down(above, depth)


def _code() -> Iterator[str]:
    """What root runs: the interpreter, its library, and our files. -I -S keeps site-packages out."""
    trees = [shipped.PACKAGE, shipped.folder("filters"), shipped.folder("units")]
    yield from (sys.executable, *trees)
    library = os.path.dirname(os.__file__)
    yield from (entry.path for entry in os.scandir(library))
    for tree in trees:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(tree) for name in names)
    yield from filter(os.path.exists, [os.path.join(sys.prefix, "pyvenv.cfg")])


def _require_trusted() -> None:
    for path in dict.fromkeys(step for start in _code() for step in _way_down(start)):
        if not os.path.lexists(path):
            continue
        found = os.lstat(path)
        shared = found.st_mode & 0o002 or (found.st_mode & 0o020 and found.st_gid != 0)
        # In a sticky folder nobody can replace root's entries, but Python would import new ones beside the package.
        sticky = found.st_mode & stat.S_ISVTX and path != os.path.dirname(shipped.PACKAGE)
        if found.st_uid != 0 or (shared and not sticky and not stat.S_ISLNK(found.st_mode)):
            fix = "install the .deb, or into a venv that only root can write, such as /opt/alfwrapper"
            raise Error(f"{path}: a user can write this, and root would run it; {fix}")


def for_units() -> str:
    if shipped.PACKAGE == "/usr/lib/python3/dist-packages/alfwrapper" and os.path.exists(PACKAGED):
        return PACKAGED
    _require_trusted()
    return " ".join(map(quote, shipped.python("cli")))
