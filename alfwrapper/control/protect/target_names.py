"""The names of the targets of `protect` that are not units. No unit has one of them, since a unit's has a suffix."""

from __future__ import annotations

import re

MACHINE, CONTAINERS, CONTAINER = "machine", "containers", "container:"


def of_container(text: str) -> str:
    """The name becomes a file's, so it must be one that Docker and Podman accept. `docker inspect` adds a slash."""
    if not re.fullmatch(r"/?[A-Za-z0-9][A-Za-z0-9_.-]{0,199}", text):
        raise ValueError("not a container's name; give it as `docker ps` or `podman ps` shows it")
    return CONTAINER + text.removeprefix("/")


def is_unit(name: str) -> bool:
    return name not in (MACHINE, CONTAINERS) and not name.startswith(CONTAINER)


def as_typed(name: str) -> str:
    """The target as it stands on the command line of `protect`."""
    if name.startswith(CONTAINER):
        return f"--container {name.removeprefix(CONTAINER)}"
    return name if is_unit(name) else f"--{name}"
