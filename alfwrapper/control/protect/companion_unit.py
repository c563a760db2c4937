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


def _provide(template: str, command: str) -> bool:
    path = f"{_STAND_INS}/{template}"
    is_stand_in = os.path.isfile(path) and ini.read_text(path).startswith(_NOTICE)
    if is_stand_in and command == own_command.PACKAGED:
        storage.write(path, None)
    with suppress(NoSuchUnit):
        if Unit(template, user=False).paths[0] != path or not is_stand_in:
            return is_stand_in
    text = ini.read_text(os.path.join(shipped.folder("units"), template))
    storage.write(path, _NOTICE + text.replace(own_command.PACKAGED, command))
    return True


def provide_units(*names: str) -> bool:
    """Any of our units. Returns whether a file may have changed, so that systemd must be reloaded."""
    command = own_command.for_units()
    own_copy.refresh()
    changed = [name for name in names if _provide(name, command)]
    return bool(changed)


def provide(service: str) -> None:
    """Reload systemd afterwards."""
    companion.require_unmasked(service, user=False)
    provide_units(companion.TEMPLATE, companion.CLEANUP_TEMPLATE)
