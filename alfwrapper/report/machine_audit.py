"""Whether the machine's filter is as `protect --machine` has set it up."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ..bpf import finding
from ..control.hooks import boot
from ..enforce import metadata
from ..errors import Error
from ..systemd import kept_files, machine_unit
from ..systemd.manager import UnitProperties
from .unit_audit import IN_FORCE, NOT_IN_FORCE, UnitState


def _why_off(has_failed: bool) -> str:
    if has_failed:
        return f"the machine's filter could not be loaded; see `journalctl -u {machine_unit.NAME}`"
    if machine_unit.is_turned_off():
        return (
            f"the kernel was started with {machine_unit.OFF}; run `alfwrapper attach --machine`, and remove that option"
        )
    return "the machine's filter is off; run `alfwrapper attach --machine`"


def states(loaded: list[UnitProperties]) -> Iterator[UnitState]:
    if not boot.is_wanted():
        return
    name = machine_unit.NAME
    has_failed = any(each.name == name and each.value("ActiveState") == "failed" for each in loaded)
    if not (running := finding.machine()):
        yield UnitState(name, NOT_IN_FORCE, _why_off(has_failed))
        return
    problem = f"its start did not finish; see `journalctl -u {name}`" if has_failed else ""
    if os.path.exists(kept_files.MACHINE_FILE) and not machine_unit.is_enabled():
        problem = f"the machine will be open after a reboot; run `systemctl enable {name}`"
    with suppress(Error):  # That is among the filter's own problems.
        if metadata.read(running).plain.dry_run:
            problem = "this is a dry run; to enforce the rules, run `alfwrapper protect --machine`"
    yield UnitState(name, NOT_IN_FORCE if problem else IN_FORCE, problem)
