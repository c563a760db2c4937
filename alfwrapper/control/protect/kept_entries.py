"""Kept entries end with the rules that they belong to. Otherwise a later `protect` would revive old bans and allows."""

from __future__ import annotations

from contextlib import suppress

from ...enforce import running
from ...enforce.stored import database, kept
from ...errors import Error, warn
from ...systemd import search, units
from ...systemd.origin import Origin
from ..apply import locked
from ..containers import rules_file
from ..hooks import boot
from . import target_names


def _has_rules(name: str) -> bool:
    """A unit may have rules of its own, besides those from `protect`."""
    if name == target_names.MACHINE:
        return boot.is_wanted()
    if name.startswith(target_names.CONTAINER):  # One that still has a filter has labels, or the machine is closed.
        return rules_file.exists(name) or any(each.cgroup for each in running.of_container(name))
    with suppress(units.NoSuchUnit):
        return search.has_rules(Origin([], unit=name).read_unit())
    return False


def forget_if_unprotected(name: str) -> None:
    """For after `protect --undo`, and after a trial that was not confirmed."""
    try:
        is_machine = name == target_names.MACHINE
        if name == target_names.CONTAINERS or _has_rules(name) or not database.exists():
            return
        with locked(), database.on_disk(writing=True) as store:
            kept.remove(store, kept.Identity(name, name if is_machine else "", ""))
            store.commit()
    except Error as error:
        warn(f"{name} keeps any kept bans and allows for its next filter: {error}")
