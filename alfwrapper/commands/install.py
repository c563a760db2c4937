from __future__ import annotations

import argparse
import os
import shlex

from .. import shipped
from ..errors import Error
from ..packaging import staging
from ..systemd import manager, own_command

_COMMAND = "/usr/local/bin/alfwrapper"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s"


def execute(options: argparse.Namespace) -> None:
    if os.geteuid() != 0:
        raise Error("this writes under /usr/local; run it as root")
    if own_command.for_units() == own_command.PACKAGED:
        raise Error("the .deb has installed all of this already")
    contents = staging.files("usr/local/lib/systemd/system", "usr/local/share", _COMMAND)
    if not os.path.isdir("/etc/fail2ban/action.d"):
        contents = {name: text for name, text in contents.items() if not name.startswith("etc/")}
    # Units call alfwrapper by this name, and it must not load whatever a venv's site-packages hold.
    contents[_COMMAND[1:]] = f'#!/bin/sh\nexec {shlex.join(shipped.python("cli"))} "$@"\n'
    staging.write("/", contents)
    os.chmod(_COMMAND, 0o755)
    if os.path.isdir("/run/systemd/system"):
        manager.systemctl("daemon-reload")
    print("\n".join(f"/{name}" for name in contents))
