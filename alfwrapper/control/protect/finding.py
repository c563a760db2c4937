"""From a target's name to the class that protects it."""

from __future__ import annotations

import os
from contextlib import suppress

from ...errors import Error
from ...systemd import manager, names, search, tools
from ...systemd.manager import UnitProperties, UnknownUnit
from . import drop_ins, storage, target_names
from .base import Protected
from .container import ProtectedContainer, ProtectedContainers
from .machine import ProtectedMachine
from .service_unit import ProtectedService
from .socket_unit import ProtectedSocket


def _protected(text: str, candidates: set[str]) -> str:
    """The one that has drop-ins from `protect`. Of two, the one that is on trial."""
    paths = [path for path in storage.every() if drop_ins.owner(path) in candidates]
    on_trial = [path for path in paths if os.path.exists(storage.trial_path(path))]
    owners = sorted(set(map(drop_ins.owner, on_trial or paths)))
    if len(owners) > 1:
        raise Error(f"{text}: both {' and '.join(owners)} are protected; name one of them in full")
    return owners[0] if owners else ""


def _serves_alone(socket: UnitProperties, service: UnitProperties) -> bool:
    """Whether a socket unit takes clients that the rules of the service of its name would not cover."""
    return (socket.active or socket.enabled) and socket.has_ip_socket() and service.name not in socket.words("Triggers")


def _unknown(text: str) -> Error:
    """People often give the name of the package."""
    files = []
    with suppress(OSError):
        files = tools.run("dpkg-query", "--listfiles", "--", text).stdout.split()
    services = [os.path.basename(path) for path in files if "/systemd/system/" in path and path.endswith(".service")]
    fix = "`alfwrapper audit` shows which unit listens"
    if services:
        fix = f"the package {text} has {', '.join(services)}, and {fix}"
    return Error(f"{text}: there is no service or socket unit of this name; {fix}")


def unit_name(text: str, is_protected: bool = False) -> str:
    """systemd's own name for a unit. A bare name means the service, whose rules cover its socket units too.

    With `is_protected`, it means the service or the socket unit, whichever has drop-ins from `protect`.
    """
    if names.full(text) == text:
        return unit.name if (unit := manager.find(text)) else text
    service, socket = manager.find(f"{text}.service"), manager.find(f"{text}.socket")
    if service and not socket and service.name != f"{text}.service":  # An alias, such as sshd for ssh.
        socket = manager.find(f"{service.name.removesuffix('.service')}.socket")
    candidates = {f"{text}.service", f"{text}.socket", *(unit.name for unit in (service, socket) if unit)}
    if is_protected and (name := _protected(text, candidates)):
        return name
    if service and socket and _serves_alone(socket, service):
        if service.active or service.enabled:
            raise Error(f"{text}: {service.name} and {socket.name} serve apart from each other; name each in full")
        return socket.name
    if service and socket and search.has_rules(socket.read()) and not search.has_rules(service.read()):
        return socket.name  # New rules go where the present ones are.
    if unit := service or socket:
        return unit.name
    for name in sorted(candidates):
        with suppress(UnknownUnit):
            UnitProperties(name)  # It raises the error for a masked one.
    if text == target_names.MACHINE:
        raise Error("machine: there is no unit of this name; for the whole machine, write --machine")
    raise _unknown(text)


def by_name(name: str) -> Protected:
    if name == target_names.MACHINE:
        return ProtectedMachine()
    if not target_names.is_unit(name):
        return ProtectedContainers() if name == target_names.CONTAINERS else ProtectedContainer(name)
    return ProtectedSocket(name) if name.endswith(".socket") else ProtectedService(name)
