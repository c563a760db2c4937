"""How a unit calls this alfwrapper, and whether root can trust it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ..errors import Error
from ..files import own_copy, ownership, shipped

PACKAGED = "/usr/bin/alfwrapper"


def quote(word: str) -> str:
    """One word of an Exec line."""
    if not word.isprintable():
        raise Error(f"{word}: a unit cannot hold control characters; rename it")
    word = word.replace("%", "%%").replace("$", "$$")
    if word.isascii() and all(c.isalnum() or c in "/_.@:=-%" for c in word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _code() -> Iterator[str]:
    """What root runs: the interpreter, its library, and our files. -I -S keeps site-packages out."""
    trees = [shipped.PACKAGE, shipped.folder("filters"), shipped.folder("units")]
    yield from (sys.executable, os.path.dirname(shipped.PACKAGE), *trees)  # Python imports from beside the package.
    library = os.path.dirname(os.__file__)
    yield from (entry.path for entry in os.scandir(library))
    for tree in trees:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(tree) for name in names)
    yield from filter(os.path.exists, [os.path.join(sys.prefix, "pyvenv.cfg")])


def _require_trusted() -> None:
    for writer in ownership.writers(*_code()):
        fix = "install the .deb, or into a venv that only root can write, such as /opt/alfwrapper"
        raise Error(f"{writer.path}: a user can write this, and root would run it; {fix}")


def for_units() -> str:
    if not own_copy.is_needed() and os.path.exists(PACKAGED):
        return PACKAGED
    _require_trusted()
    return " ".join(map(quote, own_copy.python("cli")))
