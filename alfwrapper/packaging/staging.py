"""The files that a package or `install` puts on a machine. As a program: stages them for the .deb."""

from __future__ import annotations

import os
import sys

from .. import cli, shipped
from ..systemd import own_command
from . import manuals


def _shipped(name: str, command: str) -> str:
    with open(os.path.join(shipped.folder("units"), name)) as file:
        return file.read().replace(own_command.PACKAGED, command)


def files(units: str, share: str, command: str) -> dict[str, str]:
    """Content by path. `command` is how units call alfwrapper."""
    parsers = {verb: cli.parser_for(verb) for verb in (*cli.VERBS, "")}
    names = [name for name in sorted(os.listdir(shipped.folder("units"))) if name.startswith("alfwrapper-")]
    zsh = "site-functions" if "local" in share else "vendor-completions"
    return {
        **{f"{units}/{name}": _shipped(name, command) for name in names},
        f"{share}/man/man1/alfwrapper.1": manuals.command_page(parsers),
        f"{share}/man/man5/alfwrapper.rules.5": manuals.rules_page(),
        f"{share}/bash-completion/completions/alfwrapper": manuals.bash_completion(parsers),
        f"{share}/zsh/{zsh}/_alfwrapper": manuals.zsh_completion(parsers),
        **{
            f"{share}/alfwrapper/{name}": _shipped(name, command)
            for name in ("drop-ins/socket.conf", "drop-ins/service.conf")
        },
        "etc/fail2ban/action.d/alfwrapper.conf": _shipped("fail2ban/alfwrapper.conf", command),
    }


def write(root: str, contents: dict[str, str]) -> None:
    os.umask(0o022)
    for name, text in contents.items():
        path = os.path.join(root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.new", "w") as file:
            file.write(text)
        os.rename(f"{path}.new", path)


if __name__ == "__main__":
    write(sys.argv[1], files("lib/systemd/system", "usr/share", own_command.PACKAGED))
