"""Runs systemd's own programs, such as systemctl, without letting the caller's environment choose or steer them."""

from __future__ import annotations

import os
import subprocess

from ..files import shipped

_TO_FIND_A_USERS_MANAGER = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "HOME")


def run(*command: str) -> subprocess.CompletedProcess[str]:
    kept = () if os.geteuid() == 0 else _TO_FIND_A_USERS_MANAGER
    environment = {**shipped.ENVIRONMENT, **{name: os.environ[name] for name in kept if name in os.environ}}
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment, cwd="/"
    )
