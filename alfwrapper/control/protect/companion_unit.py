"""Makes sure that the companion's units are there, since a service that requires a missing unit does not start."""

from __future__ import annotations

import os
from contextlib import suppress

from ...files import ini, own_copy, shipped
from ...systemd import companion, own_command
from ...systemd.units import NoSuchUnit, Unit
from . import storage

_STAND_INS = "/usr/local/lib/systemd/system"
_NOTICE = "# Written by `alfwrapper protect`, because neither the .deb nor `alfwrapper install` had installed it.\n"


def _provide(template: str, command: str) -> None:
    path = f"{_STAND_INS}/{template}"
    is_stand_in = os.path.isfile(path) and ini.read_text(path).startswith(_NOTICE)
    if is_stand_in and command == own_command.PACKAGED:
        storage.write(path, None)
    with suppress(NoSuchUnit):
        if Unit(template, user=False).paths[0] != path or not is_stand_in:
            return
    text = ini.read_text(os.path.join(shipped.folder("units"), template))
    storage.write(path, _NOTICE + text.replace(own_command.PACKAGED, command))


def provide_unit(name: str) -> None:
    """Another of our units."""
    command = own_command.for_units()
    own_copy.refresh()
    _provide(name, command)


def provide(service: str) -> None:
    """Reload systemd afterwards."""
    command = own_command.for_units()
    companion.require_unmasked(service, user=False)
    own_copy.refresh()
    for template in (companion.TEMPLATE, companion.CLEANUP_TEMPLATE):
        _provide(template, command)
