"""Turns the filtering of containers on and off. While it is on, systemd runs our hooks for each container."""

from __future__ import annotations

import os
from collections.abc import Collection

from ...containers.model import Inspected
from ...errors import Error
from ...systemd import own_command, unit_syntax
from ...systemd.manager import systemctl
from ..apply import Caution
from ..protect import companion_unit, storage
from . import filtering, gate, hooks, runtimes
from .runtimes import DOCKER, DockerService

TEMPLATES = ("alfwrapper-container@.service", "alfwrapper-ports@.service")
_FORMAT = 1
_NOTICE = "# Written by `alfwrapper protect --containers`, and removed by `alfwrapper protect --undo --containers`.\n"
_SCOPE = """\
[Unit]
Requires=alfwrapper-container@%N.service
After=alfwrapper-container@%N.service
Wants=alfwrapper-ports@%N.service
"""
_SERVICE = """\
[Unit]
Wants=alfwrapper-ports@docker.service

[Service]
ExecStartPre={command} attach --before-start --container docker
"""
# By runtime and unit. One scope's drop-in applies to all whose names start with its own.
_DROP_INS = {
    DOCKER: {"docker.service": _SERVICE, "docker-.scope": _SCOPE},
    "podman": {"libpod-conmon-.scope": "# This hides the drop-in for libpod-.scope.\n", "libpod-.scope": _SCOPE},
}


def _path(unit: str) -> str:
    return f"/etc/systemd/system/{unit}.d/alfwrapper-containers.conf"


def is_on(runtime: str = "") -> bool:
    """For this runtime, or else for any."""
    wanted = [units for name, units in _DROP_INS.items() if runtime in ("", name)]
    return any(all(os.path.exists(_path(unit)) for unit in units) for units in wanted)


def _read(unit: str) -> str | None:
    try:
        with open(_path(unit), errors="replace") as file:
            text = file.read()
    except FileNotFoundError:
        return None
    unit_syntax.require_format(text, _path(unit), _FORMAT)
    return text


def _write(wanted: list[str]) -> None:
    """Leave the drop-ins of these runtimes, and no others."""
    command = own_command.for_units() if wanted else ""
    texts = {
        unit: f"{_NOTICE}# Format {_FORMAT}\n{text.format(command=command)}" if name in wanted else None
        for name, units in _DROP_INS.items()
        for unit, text in units.items()
    }
    changed = {unit: text for unit, text in texts.items() if _read(unit) != text}
    for unit, text in changed.items():
        storage.write(_path(unit), text)
    if changed:
        systemctl("daemon-reload")


def obstacles(may_start: bool = False, unasked: Collection[str] = ()) -> dict[str, str]:
    """By runtime: why its containers cannot be filtered."""
    asked = (runtime for runtime in runtimes.present(may_start) if runtime.name not in unasked)
    found = {runtime.name: runtimes.obstacle(runtime) for runtime in asked}
    return {name: cause for name, cause in found.items() if cause}


def prepare(left_out: dict[str, str]) -> bool:
    """From now on each container starts behind its rules, also under a runtime that is installed later.

    Returns whether that is new, so that the running ones need refresh().
    """
    is_new = not all(is_on(name) for name in _DROP_INS if name not in left_out)
    companion_unit.provide_units(*TEMPLATES)
    _write([name for name in _DROP_INS if name not in left_out or is_on(name)])
    if DOCKER not in left_out and (path := DockerService.now().cgroup) and not gate.is_on(path):
        gate.close(path)
        return True
    return is_new


def turn_on(left_out: dict[str, str]) -> list[str]:
    """`left_out` is from obstacles(). Returns what went wrong with running containers."""
    prepare(left_out)
    return refresh()


def put_on(found: Inspected, caution: Caution) -> None:
    filtering.put_on(found, DockerService.now().cgroup if found.container.runtime == DOCKER else "", caution)


def is_in_line(left_out: dict[str, str]) -> bool:
    """Whether turn_on() would change nothing."""
    if not all(is_on(name) for name in _DROP_INS if name not in left_out):
        return False
    path = "" if DOCKER in left_out else DockerService.now().cgroup
    if path and (not gate.is_on(path) or gate.closed_sockets(path)):
        return False
    present = (each for each in runtimes.present(may_start=False) if each.name not in left_out)
    return all(filtering.is_in_line(found) for runtime in present for found in runtime.every())


def refresh(ignores_labels: bool = False) -> list[str]:
    """Bring all running containers in line with their rules. Returns what went wrong."""
    problems: list[str] = []
    for runtime in runtimes.present(may_start=False):
        try:
            problems += hooks.put_on_all(runtime, ignores_labels) if ignores_labels or is_on(runtime.name) else ()
        except Error as error:
            problems.append(str(error))
    return problems


def turn_off() -> list[str]:
    _write([])
    problems = refresh(ignores_labels=True)
    if path := DockerService.now().cgroup:
        gate.remove(path)
    return problems
