"""Lets a command take itself for the main process of a service, without systemd."""

import os

from lab import inside


def in_service(lab):
    """A command prefix. Each call gives a service of another name."""
    path = lab.cgroup() / f"web-{os.urandom(4).hex()}.service"
    path.mkdir()
    return [*inside(path), "sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "sh"]
