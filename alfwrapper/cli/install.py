"""As a program, this stages the same files for the .deb."""

from __future__ import annotations

import argparse
import os
import sys

from ..errors import Error
from ..files import shipped
from ..packaging import activation, launcher, staging
from ..systemd import own_command
from .manuals import generated

_COMMAND = "/usr/local/bin/alfwrapper"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s"


def execute(options: argparse.Namespace) -> None:
    if os.geteuid() != 0:
        raise Error("`install` writes under /usr/local; run it as root")
    if own_command.for_units() == own_command.PACKAGED:
        raise Error("the Debian package has already installed these files; there is nothing to do")
    contents = {_COMMAND[1:]: launcher.text(sys.executable, os.path.dirname(shipped.PACKAGE))}
    contents.update(staging.files("usr/local/lib/systemd/system", "usr/local/share", _COMMAND, generated.files()))
    if not os.path.isdir("/etc/fail2ban/action.d"):
        contents = {name: text for name, text in contents.items() if not name.startswith("etc/")}
    added = [os.path.basename(name) for name in contents if not os.path.exists(f"/{name}")]
    staging.write("/", contents)
    print("\n".join(f"/{name}" for name in contents), flush=True)
    activation.activate(added)


if __name__ == "__main__":
    staged = staging.files("lib/systemd/system", "usr/share", own_command.PACKAGED, generated.files())
    staged[own_command.PACKAGED[1:]] = launcher.text("/usr/bin/python3", shipped.DEBIAN_MODULES)
    staging.write(sys.argv[1], staged)
