"""The system's units that have rules, and whether those are in force."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ..errors import Error
from ..rules.table import RULES
from ..systemd import checks, companion, manager, names, search, steering, units
from ..systemd.manager import UnitProperties
from ..systemd.origin import RULES_FILE
from ..systemd.units import Unit

IN_FORCE, STOPPED, NOT_IN_FORCE = "in force", "stopped", "not in force"
_RULE_FLAGS = {RULES_FILE, *(rule.flag for rule in RULES.values())}


class UnitState(NamedTuple):
    unit: str
    state: str
    problem: str = ""


class Enforcer(NamedTuple):
    """A running filter."""

    is_roots: bool
    dry_run: bool


Filters = Mapping[str, list[Enforcer]]  # By unit.


def _commands(unit: Unit) -> Iterator[list[str]]:
    """The words of each Exec line that starts alfwrapper, up to those of the program."""
    for section, key in (("Socket", "ExecStartPost"), ("Service", "ExecStartPre"), ("Service", "ExecStart")):
        for line in unit.values(section, key):
            if "alfwrapper" in line.value:
                yield line.value.partition(" -- ")[0].replace("=", " ").split()


def _loads_a_filter(words: list[str]) -> bool:
    if "attach" in words:
        return "xdp" in words or ("--unit" in words and "--verify" not in words)
    return "run" in words and not _RULE_FLAGS.isdisjoint(words)


def _is_in_another_namespace(unit: Unit) -> bool:
    section = "Socket" if unit.name.endswith(".socket") else "Service"
    return unit.is_on(section, "PrivateNetwork") or bool(unit.last(section, "NetworkNamespacePath"))


def _has_failed(loaded: UnitProperties) -> bool:
    """Restart= can keep a unit that never starts from counting as failed."""
    has_tried = loaded.value("Result") not in ("", "success") or loaded.value("NRestarts") not in ("", "0")
    state = loaded.value("ActiveState")
    return state == "failed" or (state in ("activating", "deactivating") and has_tried)


def _enforcement(loaded: UnitProperties, unit: Unit, filters: Filters, failed: set[str]) -> UnitState | None:
    name, is_active = loaded.name, loaded.value("ActiveState") in ("active", "reloading")
    if companion.name_for(name) in failed and not is_active:
        return UnitState(name, NOT_IN_FORCE, f"its filter could not be attached; see `journalctl -u {name}`")
    commands = list(filter(_loads_a_filter, _commands(unit)))
    if not (commands or unit.rule_lines()) or _is_in_another_namespace(unit):
        return None
    has_hook = any("--unit" in words for words in commands) or companion.is_required_by(unit)
    if has_hook or not commands:
        checks.require_enforced(unit)
    if (service := checks.lender(unit)) and all(RULES[line.key].is_outgoing for line in service.rule_lines()):
        return None  # There is nothing to put on the socket.
    holder = name if commands or checks.is_service(unit) else unit.service
    # A hook runs as root. A user's own unit may have the same name, and its filter must not stand in.
    found = [each for each in filters.get(holder, ()) if each.is_roots or not has_hook]
    if found and all(each.dry_run for each in found):
        return UnitState(name, NOT_IN_FORCE, "this is a dry run; remove DryRun=, then reload it")
    if found:
        return UnitState(name, IN_FORCE)
    if _has_failed(loaded):
        return UnitState(name, NOT_IN_FORCE, f"the unit has failed; see `journalctl -u {name}`")
    is_done = loaded.value("SubState") == "exited" and not any("xdp" in words for words in commands)
    if is_done and has_hook and checks.has_late_commands(unit):
        cause = "it is active without a cgroup, so its reload and stop commands have no filter"
        return UnitState(name, NOT_IN_FORCE, f"{cause}; remove RemainAfterExit=")
    if is_active and (commands or has_hook) and not is_done:
        return UnitState(name, NOT_IN_FORCE, f"it is active, and has no filter; run `systemctl restart {name}`")
    return UnitState(name, STOPPED)


def _judge(loaded: UnitProperties, filters: Filters, failed: set[str]) -> UnitState | None:
    unit = Unit(loaded.name, False, loaded.origin().unit_files)
    state = _enforcement(loaded, unit, filters, failed)
    try:
        steering.require_none_in(unit)
    except Error as error:
        state = state or UnitState(loaded.name, IN_FORCE if loaded.value("ActiveState") == "active" else STOPPED)
        return state._replace(problem="; also ".join(filter(None, (state.problem, str(error)))))
    return state


class SystemUnits:
    def __init__(self) -> None:
        self._loaded = list(manager.every_unit()) if os.path.isdir("/run/systemd/system") else []
        self.socket_units: dict[int, str] = {}
        for each in (each for each in self._loaded if each.value("ActiveState") == "active" and each.has_ip_socket()):
            with suppress(Error):
                self.socket_units.update((address.endpoint.slot, each.name) for address in each.addresses())

    def states(self, filters: Filters) -> Iterator[UnitState]:
        # systemd forgets stopped units, and does not know new drop-ins, so the folders are searched too.
        found = (each.unit for each in search.files_in(units.folders(user=False)))
        named = {name for name in found if name.endswith((".service", ".socket"))}
        mentions_us, candidates = cache(search.mentions_us), {}
        for each in self._loaded:
            is_named = not named.isdisjoint((*each.value("Names").split(), names.template(each.name)))
            if is_named or any(map(mentions_us, each.origin().unit_files)):
                candidates[each.name] = each
        for name in named.difference(*(each.value("Names").split() for each in self._loaded)) - candidates.keys():
            if not re.search(r"[@-]\.\w+$", name):
                candidates[name] = UnitProperties(name, f"Id={name}\nLoadState=loaded\nActiveState=inactive")
        failed = {each.name for each in self._loaded if each.value("ActiveState") == "failed"}
        for name, each in sorted(candidates.items()):
            if names.is_for_one_connection(name) or companion.is_one_or_its_cleanup(name):
                continue
            try:
                if state := _judge(each, filters, failed):
                    yield state
            except units.NoSuchUnit:
                continue  # A drop-in that outlived its unit.
            except Error as error:
                yield UnitState(each.name, NOT_IN_FORCE, str(error))
