"""As a program, this stages the same files for the .deb."""

from __future__ import annotations

import argparse
import glob
import os
import shutil
import subprocess
import sys

from ..addresses.sets import TIMER
from ..errors import Error, warn
from ..files import own_copy, shipped
from ..packaging import launcher, redirecting, removal, staging
from ..systemd import manager, own_command
from .manuals import generated

_COMMAND = "/usr/local/bin/alfwrapper"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--remove [--force]]"
    parser.add_argument("--remove", action="store_true", help="delete those files again, unless units need them")
    parser.add_argument("--force", action="store_true", help="with --remove: even if units need them")


def _activate(added: list[str]) -> None:
    """As debian/postinst does for the .deb. `added` names the files that were not there before."""
    # In a process of its own, so that no failure of it can fail the installation.
    if subprocess.run(
        own_copy.python("packaging.upgrade"), stdout=sys.stderr, env=shipped.ENVIRONMENT, cwd="/"
    ).returncode:
        warn("the filters were not compiled, or the drop-ins of `protect` not updated; run `install` again")
    if not os.path.isdir("/run/systemd/system"):
        return
    manager.systemctl("daemon-reload")
    manager.systemctl("try-restart", "alfwrapper-broker.service")
    # Only the first time, so that an admin's `systemctl disable` outlasts an upgrade.
    if TIMER in added:
        manager.systemctl("enable", "--now", TIMER)


def _remove(contents: dict[str, str]) -> None:
    paths = [f"/{name}" for name in contents]
    has_package, has_systemd = os.path.exists(own_command.PACKAGED), os.path.isdir("/run/systemd/system")
    if has_systemd and not has_package and os.path.exists(_COMMAND):
        manager.systemctl("disable", "--now", TIMER, "alfwrapper-broker.socket")
        manager.systemctl("stop", "alfwrapper-broker.service", "alfwrapper-reload@*.path")
        paths += glob.glob("/etc/systemd/system/*.wants/alfwrapper-reload@*.path")
    for path in filter(os.path.lexists, paths):
        if has_package and path.startswith("/etc/"):  # The .deb has a file of the same name.
            staging.write("/", {path: contents[path[1:]].replace(_COMMAND, own_command.PACKAGED)})
        else:
            os.unlink(path)
            print(f"removed {path}")
    if os.path.isdir(own_copy.FOLDER):
        shutil.rmtree(own_copy.FOLDER)
        print(f"removed {own_copy.FOLDER}")
    if has_systemd:
        manager.systemctl("daemon-reload")


def execute(options: argparse.Namespace) -> int:
    if options.force and not options.remove:
        raise Error("--force goes with --remove; leave it out")
    if os.geteuid() != 0:
        raise Error("`install` writes under /usr/local; run it as root")
    contents = {_COMMAND[1:]: launcher.text(own_copy.interpreter(), own_copy.FOLDER)}
    contents.update(staging.files("usr/local/lib/systemd/system", "usr/local/share", _COMMAND, generated.files()))
    if options.remove:
        if not options.force and removal.is_refused():
            return 2
        _remove(contents)
        return 0
    if (command := own_command.for_units()) == own_command.PACKAGED:
        raise Error("the Debian package has already installed these files; there is nothing to do")
    if not os.path.isdir("/etc/fail2ban/action.d"):
        contents = {name: text for name, text in contents.items() if not name.startswith("etc/")}
    added = [os.path.basename(name) for name in contents if not os.path.exists(f"/{name}")]
    own_copy.refresh()
    staging.write("/", contents)
    print("\n".join([own_copy.FOLDER, *(f"/{name}" for name in contents)]), flush=True)
    redirecting.drop_ins(command)
    _activate(added)
    redirecting.warn_of_other_units(_COMMAND)
    return 0


if __name__ == "__main__":
    staged = staging.files("lib/systemd/system", "usr/share", own_command.PACKAGED, generated.files())
    staged[own_command.PACKAGED[1:]] = launcher.text("/usr/bin/python3", shipped.DEBIAN_MODULES)
    staging.write(sys.argv[1], staged)
