"""The unit that this process runs in, if it does."""

from __future__ import annotations

import os
from contextlib import suppress


def name() -> str:
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        with suppress(OSError), open("/proc/self/cgroup") as file:
            units = [part for part in file.read().replace("\n", "/").split("/") if part.endswith(".service")]
            return units[-1] if units else ""
    return ""


def scope_command() -> list[str]:
    """What to put before a command that must outlive a socket's hook.

    systemd is not told when a socket unit's last process ends, so a process
    left in there holds up every stop for the whole of TimeoutSec=.
    """
    with suppress(OSError), open("/proc/self/cgroup") as file:
        for unit in (line.rpartition("/")[2] for line in file.read().splitlines()):
            if unit.endswith(".socket"):
                scope = ["systemd-run", "--scope", "--quiet", "--collect", "--no-ask-password"]
                scope += [f"--unit=alfwrapper-keeper-{os.urandom(4).hex()}", f"--description=Keeper of {unit}"]
                if os.geteuid() == 0:
                    return [*scope, "--"]
                return ["env", f"XDG_RUNTIME_DIR=/run/user/{os.geteuid()}", *scope, "--user", "--"]
    return []
