"""The unit that closes the machine at boot."""

from __future__ import annotations

import os

from ..errors import Error

NAME = "alfwrapper-machine.service"
LINK = f"/etc/systemd/system/sysinit.target.wants/{NAME}"
OFF = "alfwrapper.machine=off"


def is_enabled() -> bool:
    return os.path.lexists(LINK)


def is_turned_off() -> bool:
    """For this boot, on the kernel's command line."""
    with open("/proc/cmdline", errors="replace") as file:
        return OFF in file.read().split()


def require_unmasked() -> None:
    if any(os.path.realpath(f"{base}/systemd/system/{NAME}") == os.devnull for base in ("/etc", "/run")):
        raise Error(f"{NAME} is masked, so the machine would be open after a reboot; run `systemctl unmask {NAME}`")
