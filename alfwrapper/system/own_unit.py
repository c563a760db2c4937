"""The service that this process is, if it is one."""

from __future__ import annotations

import os
from contextlib import suppress


def name() -> str:
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        with suppress(OSError), open("/proc/self/cgroup") as file:
            units = [part for part in file.read().replace("\n", "/").split("/") if part.endswith(".service")]
            return units[-1] if units else ""
    return ""
