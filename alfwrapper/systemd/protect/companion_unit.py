"""Makes sure that alfwrapper@.service is there, since a service that requires a missing unit does not start."""

from __future__ import annotations

import os
from contextlib import suppress

from ... import shipped
from ...errors import Error
from ...parsing import ini
from .. import companion, own_command
from ..units import NoSuchUnit, Unit
from . import storage

_STAND_IN = f"/usr/local/lib/systemd/system/{companion.TEMPLATE}"
_NOTICE = "# Written by `alfwrapper protect`, because neither the .deb nor `alfwrapper install` had installed it.\n"


def provide(service: str) -> None:
    """Reload systemd afterwards."""
    command, name = own_command.for_units(), companion.name_for(service.replace("@.", "@any."))
    is_stand_in = os.path.isfile(_STAND_IN) and ini.read_text(_STAND_IN).startswith(_NOTICE)
    if is_stand_in and command == own_command.PACKAGED:
        storage.write(_STAND_IN, None)
    with suppress(NoSuchUnit):
        unit = Unit(name, user=False)
        if not unit.lines:
            raise Error(f"{unit.paths[0]}: this masks {name}, so {service} could not start; remove it")
        if not (is_stand_in and unit.paths[0] == _STAND_IN):
            return
    text = ini.read_text(os.path.join(shipped.folder("units"), companion.TEMPLATE))
    storage.write(_STAND_IN, _NOTICE + text.replace(own_command.PACKAGED, command))
