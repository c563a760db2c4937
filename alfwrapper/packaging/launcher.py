"""The command that the .deb and `install` put on a machine. Root runs it, at times with a service's environment."""

from __future__ import annotations

from ..errors import Error

_MAX_FIRST_LINE = 255  # The kernel cuts a longer one short.
_TEXT = """\
#!/usr/bin/env -S -u PYTHONEXECUTABLE -u __PYVENV_LAUNCHER__ {python} -IS
# -I and -S make Python ignore PYTHONPATH, the working directory and all site-packages. It would still take its
# own library from where those two variables point.
import sys

sys.path.append({folder!a})
from alfwrapper.cli import main

sys.exit(main())
"""


def text(python: str, folder: str) -> str:
    """`folder` is the one that holds our package."""
    is_plain = all(character.isalnum() or character in "/._-" for character in python)
    quoted = python if is_plain else "'" + python.replace("\\", "\\\\").replace("'", "\\'") + "'"
    script = _TEXT.format(python=quoted, folder=folder)
    if not python.isprintable() or script.encode().index(b"\n") > _MAX_FIRST_LINE:
        raise Error(f"{python}: a script's first line cannot hold this path; install into /opt/alfwrapper instead")
    return script
