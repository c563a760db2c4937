"""From a unit's name to the class that protects it."""

from __future__ import annotations

from ...errors import Error
from ...systemd import names
from ...systemd.manager import UnitProperties, UnknownUnit
from . import drop_ins, storage
from .base import Protected
from .service_unit import ProtectedService
from .socket_unit import ProtectedSocket


def unit_name(text: str, is_protected: bool = False) -> str:
    """systemd's own name for a unit. A bare name means the socket if there is one, or else the service.

    With `is_protected`, it means the one of them that has drop-ins from `protect`.
    """
    candidates = [text] if names.full(text) == text else [f"{text}.socket", f"{text}.service"]
    loaded, unusable = [], []
    for name in candidates:
        try:
            loaded.append(UnitProperties(name).name)
        except UnknownUnit:
            continue
        except Error:
            unusable.append(name)  # Such as a masked one, which the error should then name.
    owners = set(map(drop_ins.owner, storage.every())) if is_protected else set()
    return next((name for name in (*loaded, *candidates) if name in owners), (loaded or unusable or candidates)[0])


def by_name(name: str) -> Protected:
    return ProtectedSocket(name) if name.endswith(".socket") else ProtectedService(name)
