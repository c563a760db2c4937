"""The unit that this process runs in, if it does."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ..kernel import cgroups


def name() -> str:
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        with suppress(OSError), open("/proc/self/cgroup") as file:
            units = [part for part in file.read().replace("\n", "/").split("/") if part.endswith(".service")]
            return units[-1] if units else ""
    return ""


def socket_name() -> str:
    """The socket unit whose hook this process is, if it is one."""
    with suppress(OSError), open("/proc/self/cgroup") as file:
        return next((line.rpartition("/")[2] for line in file.read().splitlines() if line.endswith(".socket")), "")
    return ""


def scope_command(unit: str) -> list[str]:
    """What to put before a command that must outlive the hook of a unit, or the session that ran `reload`.

    systemd kills what a service's hook leaves behind. It is not told when a socket unit's last process
    ends, so a process left in there holds up every stop for the whole of TimeoutSec=.
    """
    runtime = "/run" if os.geteuid() == 0 else f"/run/user/{os.geteuid()}"
    if not unit or not os.path.exists(f"{runtime}/systemd/private"):
        return []
    scope = ["systemd-run", "--scope", "--quiet", "--collect", "--no-ask-password"]
    scope += [f"--unit=alfwrapper-keeper-{os.urandom(4).hex()}", f"--description=Keeper of {unit}"]
    return [*scope, "--"] if os.geteuid() == 0 else ["env", f"XDG_RUNTIME_DIR={runtime}", *scope, "--user", "--"]


def enter_own_scope() -> None:
    """A login session's cgroup is root's, so there a user's process moves to a scope of the user's own manager."""
    if os.geteuid() == 0 or os.access(before := cgroups.path_of(os.getpid()), os.W_OK):
        return
    from . import tools

    manager = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    properties = f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed".split()
    scope = f"alfwrapper-{os.urandom(4).hex()}.scope"
    start = ["StartTransientUnit", "ssa(sv)a(sa(sv))", scope, "fail", *properties, "0"]
    with suppress(OSError):  # After any failure, making the cgroup fails too, and says why.
        if tools.run("busctl", "--user", "call", *manager, *start).returncode:
            return
        deadline = time.monotonic() + 30
        while cgroups.path_of(os.getpid()) == before and time.monotonic() < deadline:
            time.sleep(0.01)
