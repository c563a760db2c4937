"""The runtimes on this machine, and the service that Docker runs in."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ...containers.model import DOCKER_SOCKET, Inspected
from ...containers.runtime import Runtime
from ...errors import Error, warn
from ...kernel import cgroups
from ...systemd import manager

DOCKER = "docker"


class DockerService(NamedTuple):
    state: str
    cgroup: str
    pid: int

    @classmethod
    def now(cls) -> DockerService:
        (said,) = manager.show([f"{DOCKER}.service"], "ActiveState", "ControlGroup", "MainPID")
        return cls(
            said["ActiveState"], said["ControlGroup"] and cgroups.folder_of(said["ControlGroup"]), int(said["MainPID"])
        )


def by_name(name: str) -> Runtime:
    if name == DOCKER:
        from ...containers.docker import Docker

        return Docker()
    from ...containers.podman import Podman

    return Podman()


def _would_start_docker() -> bool:
    service, socket = manager.show([f"{DOCKER}.service", f"{DOCKER}.socket"], "ActiveState", "MainPID")
    return service["MainPID"] == "0" and socket["ActiveState"] == "active"


def present(may_start: bool) -> Iterator[Runtime]:
    """A question on Docker's socket makes systemd start Docker, and with it the containers that restart always."""
    if not os.path.isdir("/run/systemd/system"):
        return
    asks_docker = os.path.exists(DOCKER_SOCKET) and (may_start or not _would_start_docker())
    for runtime in map(by_name, (DOCKER, "podman") if asks_docker else ("podman",)):
        if runtime.is_present():
            yield runtime


def running_containers() -> list[Inspected]:
    """A runtime that does not answer must not hold up a report on the other ports."""
    found: list[Inspected] = []
    for runtime in present(may_start=False):
        try:
            found += (each for each in runtime.every() if each.pid)
        except Error as error:
            warn(f"containers are left out: {error}")
    return found


def obstacle(runtime: Runtime) -> str:
    """Why none of its containers can be filtered, and the fix."""
    found = runtime.obstacle()
    if not found and runtime.name == DOCKER and not DockerService.now().pid:
        return (
            f"Docker does not run as {DOCKER}.service, so its proxy cannot be filtered; use Debian's or Docker's .deb"
        )
    return found


def rootless() -> Iterator[tuple[int, str]]:
    """The user and the name of each running container of a user's Podman. A user's Docker has the empty name."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/comm", "rb") as file:
                program = file.read().strip()
            if program in (b"conmon", b"dockerd") and (user := os.stat(f"/proc/{pid}").st_uid):
                with open(f"/proc/{pid}/cmdline", errors="replace") as text:
                    words = text.read(65536).split("\0")
                if "--exec" not in words and "-e" not in words:
                    yield user, dict(zip(words, words[1:])).get("-n", "")
        except OSError:
            continue  # It has ended.
