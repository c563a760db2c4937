"""Puts what `install` wrote into effect. debian/postinst does the same for the .deb."""

from __future__ import annotations

import os
import subprocess
import sys

from ..errors import warn
from ..files import shipped
from ..systemd import manager

_TIMER = "alfwrapper-update.timer"


def activate(added: list[str]) -> None:
    """`added` names the files that were not there before."""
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
    if _TIMER in added:
        manager.systemctl("enable", "--now", _TIMER)
