"""Filters the socket units that a killed change left out, after it had filtered their service's cgroup.

repair() cannot, because it works on filters, and these sockets have none.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..enforce import metadata
from ..enforce.targets.base import Job, RunningFilter
from ..errors import Error
from .apply import Caution


def units(filters: Sequence[RunningFilter]) -> set[str]:
    """Those that were to get their first filter with a table of these, and have none. Some may have stopped since."""
    known = [metadata.read(each.loaded) for each in filters if each.is_own]
    awaited = {unit for each in known if each.origin.unit.endswith(".service") for unit in each.newly_filtered}
    return {unit for unit in awaited if unit.endswith(".socket")} - {each.unit for each in known}


def catch_up(names: set[str], filters: Sequence[RunningFilter]) -> None:
    """Those of them that listen get the rules and the live entries of their service's filters."""
    from ..systemd import checks, manager
    from . import as_loaded
    from .hooks.attaching import filter_service, is_filtered

    present = (metadata.read(each.again().loaded) for each in filters)
    known = next(each for each in present if each.origin.unit.endswith(".service"))
    service = known.origin.unit
    try:
        found = [unit for unit in map(manager.find, sorted(names)) if unit and unit.active]
        if found := [unit for unit in found if not is_filtered(unit) and checks.lender(unit.read())]:
            job = Job(as_loaded.read(known), known.origin, service)
            filter_service(job, manager.UnitProperties(service), found, "", Caution.FORCED, remember=False)
    except Error as error:
        fix = f"then run `alfwrapper attach --unit {service}`"
        raise Error(f"the change holds, but not on {' and '.join(sorted(names))}: {error}; {fix}") from None
