"""The files that the .deb or `install` puts on a machine."""

from __future__ import annotations

import os
from pathlib import Path

from ..files import shipped, storage
from ..systemd import own_command


def _documentation(share: str, manuals: dict[str, str]) -> dict[str, str]:
    contents = dict(manuals)
    zsh = "site-functions" if "local" in share else "vendor-completions"
    return {
        f"{share}/bash-completion/completions/alfwrapper": contents.pop("completion.bash"),
        f"{share}/zsh/{zsh}/_alfwrapper": contents.pop("completion.zsh"),
        **{f"{share}/man/man{name[-1]}/{name}": page for name, page in contents.items()},
    }


def files(units: str, share: str, command: str, manuals: dict[str, str]) -> dict[str, str]:
    """Content by path. `units` is the folder for system units, and `command` is how units call alfwrapper."""
    destinations = {
        "alfwrapper[-@]*": units,
        "user/*": os.path.join(os.path.dirname(share), "lib/systemd/user"),
        "drop-ins/*": f"{share}/alfwrapper/drop-ins",
        "fail2ban/*": "etc/fail2ban/action.d",
    }
    contents = {
        f"{folder}/{path.name}": path.read_text("utf-8").replace(own_command.PACKAGED, command)
        for pattern, folder in destinations.items()
        for path in sorted(Path(shipped.folder("units")).glob(pattern))
    }
    return {**contents, **(_documentation(share, manuals) if manuals else {})}


def write(root: str, contents: dict[str, str]) -> None:
    for name, text in contents.items():
        storage.write_whole(os.path.join(root, name), text.encode(), 0o755 if text.startswith("#!") else 0o644)
