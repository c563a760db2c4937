"""As a program, this stages the same files for the .deb."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from ..addresses.sets import TIMER
from ..errors import Error, warn
from ..files import shipped
from ..packaging import launcher, staging
from ..systemd import manager, own_command
from .manuals import generated

_COMMAND = "/usr/local/bin/alfwrapper"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s"


def _activate(added: list[str]) -> None:
    """As debian/postinst does for the .deb. `added` names the files that were not there before."""
    # In a process of its own, so that no failure of it can fail the installation.
    if subprocess.run(
        shipped.python("packaging.upgrade"), stdout=sys.stderr, env=shipped.ENVIRONMENT, cwd="/"
    ).returncode:
        warn("the filters were not compiled, or the drop-ins of `protect` not updated; run `install` again")
    if not os.path.isdir("/run/systemd/system"):
        return
    manager.systemctl("daemon-reload")
    manager.systemctl("try-restart", "alfwrapper-broker.service")
    # Only the first time, so that an admin's `systemctl disable` outlasts an upgrade.
    if TIMER in added:
        manager.systemctl("enable", "--now", TIMER)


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
    _activate(added)


if __name__ == "__main__":
    staged = staging.files("lib/systemd/system", "usr/share", own_command.PACKAGED, generated.files())
    staged[own_command.PACKAGED[1:]] = launcher.text("/usr/bin/python3", shipped.DEBIAN_MODULES)
    staging.write(sys.argv[1], staged)
