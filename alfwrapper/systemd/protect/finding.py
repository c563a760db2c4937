"""From a unit's name to the class that protects it."""

from __future__ import annotations

from contextlib import suppress

from ...errors import Error
from ..manager import UnitProperties
from ..units import full_name
from .base import Protected
from .service_unit import ProtectedService
from .socket_unit import ProtectedSocket


def unit_name(text: str) -> str:
    """systemd's own name for a unit. A bare name means the socket if there is one, or else the service."""
    names = [full_name(text)]
    if names[0] != text:
        names.append(f"{text}.service")
    for name in names:
        with suppress(Error):
            return UnitProperties(name).name
    return names[0]


def by_name(name: str) -> Protected:
    return ProtectedSocket(name) if name.endswith(".socket") else ProtectedService(name)
