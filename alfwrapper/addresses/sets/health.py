"""Failed and overdue updates, for `status` and `audit`."""

from __future__ import annotations

import os
import time

from ...errors import Error, printable
from . import store
from .definition import Definition, Source, read_definition
from .sources import DAY, HOUR, MINUTE

TIMER = "alfwrapper-update.timer"
_GRACE = 15 * MINUTE


def age(moment: float) -> str:
    """How long ago a moment was, like "3 hours"."""
    seconds = max(0, time.time() - moment)
    units = ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "second"))
    count = int(seconds // size)
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def _source_problem(definition: Definition, source: Source) -> str:
    stored = store.newest(definition, source)
    state, command = stored.state, f"`alfwrapper update {definition.name}`"
    if not stored.exists:
        return f"never fetched: {state.problem}" if state.problem else f"never fetched; run {command}"
    if not stored.digest() or not state.succeeded:
        return f"the stored files are damaged; run {command}"
    if state.problem:
        return f"{state.problem}; the last good copy is {age(state.succeeded)} old"
    if time.time() - state.succeeded > 2 * source.refresh + _GRACE:
        systemctl = "systemctl" if os.geteuid() == 0 else "systemctl --user"
        fix = f"run `{systemctl} enable --now {TIMER}`"
        return f"the update is overdue, and the copy is {age(state.succeeded)} old; {fix}"
    return ""


def problems(name: str) -> list[str]:
    """One line for each. This reads no list and raises nothing."""
    try:
        definition = read_definition(name)
    except Error as error:
        return [printable(str(error))]
    found = [(source, _source_problem(definition, source)) for source in definition.fetched_sources]
    return [printable(f"@{name}: {source}: {problem}") for source, problem in found if problem]
