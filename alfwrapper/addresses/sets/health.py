"""Failed and overdue updates, for `update`, `status` and `audit`."""

from __future__ import annotations

import os
import time

from ...errors import Error, printable
from . import store
from .definition import Definition, Source, read_definition
from .sources import DAY, HOUR, MINUTE

TIMER = "alfwrapper-update.timer"
_GRACE = 15 * MINUTE
_MAX_DATA_AGE = 365 * DAY


def age(moment: float) -> str:
    """How long ago a moment was, like "3 hours"."""
    seconds = max(0, time.time() - moment)
    units = ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "second"))
    count = int(seconds // size)
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def _time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def old_data(source: Source, state: store.State) -> str:
    """Why the location data is not good enough for this source, if it is not."""
    if source.accept_old_data or not state.data_date or time.time() - state.data_date <= _MAX_DATA_AGE:
        return ""
    fix = "let `alfwrapper update` reach location.ipfire.org, or add AcceptOldData=yes to the set"
    return f"the location data is {age(state.data_date)} old, which is over a year; {fix}"


def what_is_in_force(definition: Definition, source: Source) -> str:
    """What follows the cause in the report of a failure."""
    stored, failed = store.newest(definition, source), store.failure(definition, source)
    state, copy, notes = stored.state, stored.copy(), []
    if copy and copy.lapsed and source.key == "Host":
        notes.append(f"its last addresses have lapsed, and only a deny rule still has them: {' '.join(copy.lapsed)}")
    if state.leaving:
        notes.append(f"its last addresses lapse at {_time(min(state.leaving.values()))}")
    elif copy and state.succeeded and source.key != "Host":
        notes.append(f"the last good copy is {age(state.succeeded)} old, and stays in force")
    if failed and failed.retry_after:
        notes.append(f"the server asked for a pause until {_time(failed.attempted + failed.retry_after)}")
    return "".join(f"; {note}" for note in notes)


def source_problem(definition: Definition, source: Source) -> str:
    stored, command = store.newest(definition, source), f"`alfwrapper update {definition.name}`"
    try:
        stored.require_known_version()
    except Error as error:
        return str(error)
    if failed := store.failure(definition, source):
        return f"{'' if stored.exists else 'never fetched: '}{failed.problem}{what_is_in_force(definition, source)}"
    if not stored.exists:
        return f"never fetched; run {command}"
    if stored.copy() is None or not stored.state.succeeded:
        return f"the stored files are damaged; run {command}"
    if time.time() - stored.state.succeeded > source.refresh + _GRACE:
        systemctl = "systemctl" if os.geteuid() == 0 else "systemctl --user"
        fix = f"run {command} and `{systemctl} enable --now {TIMER}`"
        return f"the update is overdue, and the copy is {age(stored.state.succeeded)} old; {fix}"
    return old_data(source, stored.state)


def problems(name: str, definition: Definition | None = None) -> list[str]:
    """One line for each. This raises nothing. With a `definition`, the set's file is not read."""
    try:
        definition = definition or read_definition(name)
        found = [(source, source_problem(definition, source)) for source in definition.fetched_sources]
    except Error as error:
        return [printable(str(error))]
    return [printable(f"@{name}: {source}: {problem}") for source, problem in found if problem]
