"""The system's units that have rules, and whether those are in force."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ..addresses.ports import slot_of
from ..errors import Error
from ..rules.table import RULES
from ..systemd import checks, companion, manager, names, search, steering, units
from ..systemd.origin import RULES_FILE
from ..systemd.units import Unit

IN_FORCE, STOPPED, NOT_IN_FORCE = "in force", "stopped", "not in force"
_PROPERTIES = "Id,Names,LoadState,ActiveState,SubState,Result,NRestarts,FragmentPath,DropInPaths,Listen"
_RULE_FLAGS = {RULES_FILE, *(rule.flag for rule in RULES.values())}


class UnitState(NamedTuple):
    unit: str
    state: str
    problem: str = ""


class Enforcer(NamedTuple):
    """A running filter."""

    is_roots: bool
    dry_run: bool


class _Loaded(NamedTuple):
    """What systemd knows of a unit. Without systemd, that is only its name."""

    name: str
    aliases: tuple[str, ...] = ()
    activity: str = "inactive"
    has_exited: bool = False
    paths: tuple[str, ...] = ()
    slots: tuple[int, ...] = ()
    is_retrying: bool = False  # Restart= can keep a unit that never starts from counting as failed.
    has_failed_companion: bool = False


def _parse_loaded(block: str) -> _Loaded | None:
    fields = dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
    if fields.get("LoadState") != "loaded" or not fields.get("FragmentPath"):
        return None
    listens = re.findall(r"^Listen=[^/@\s]\S*:(\d+)\S* \((Stream|Datagram)\)$", block, re.MULTILINE)
    return _Loaded(
        name=fields["Id"],
        aliases=tuple(fields.get("Names", "").split()),
        activity=fields["ActiveState"],
        has_exited=fields["SubState"] == "exited",
        paths=(fields["FragmentPath"], *shlex.split(fields.get("DropInPaths", ""))),
        slots=tuple(slot_of(kind == "Stream", int(port)) for port, kind in listens),
        is_retrying=fields["ActiveState"] in ("activating", "deactivating")
        and (fields.get("Result", "success") != "success" or fields.get("NRestarts", "0") != "0"),
    )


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


def _enforcement(loaded: _Loaded, unit: Unit, filters: Mapping[str, list[Enforcer]]) -> UnitState | None:
    name, is_active = loaded.name, loaded.activity in ("active", "reloading")
    if loaded.has_failed_companion and not is_active:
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
    if loaded.activity == "failed" or loaded.is_retrying:
        return UnitState(name, NOT_IN_FORCE, f"the unit has failed; see `journalctl -u {name}`")
    is_done = loaded.has_exited and not any("xdp" in words for words in commands)
    if is_done and has_hook and checks.has_late_commands(unit):
        cause = "it is active without a cgroup, so its reload and stop commands have no filter"
        return UnitState(name, NOT_IN_FORCE, f"{cause}; remove RemainAfterExit=")
    if is_active and (commands or has_hook) and not is_done:
        return UnitState(name, NOT_IN_FORCE, f"it is active, and has no filter; run `systemctl restart {name}`")
    return UnitState(name, STOPPED)


def _judge(loaded: _Loaded, filters: Mapping[str, list[Enforcer]]) -> UnitState | None:
    unit = Unit(loaded.name, False, loaded.paths)
    state = _enforcement(loaded, unit, filters)
    try:
        steering.require_none_in(unit)
    except Error as error:
        state = state or UnitState(loaded.name, IN_FORCE if loaded.activity == "active" else STOPPED)
        return state._replace(problem="; also ".join(filter(None, (state.problem, str(error)))))
    return state


class SystemUnits:
    def __init__(self) -> None:
        self._loaded: list[_Loaded] = []
        if os.path.isdir("/run/systemd/system"):
            text = manager.systemctl("show", "--all", "-p", _PROPERTIES, "--", "*.service", "*.socket", user=False)
            self._loaded = list(filter(None, map(_parse_loaded, text.split("\n\n"))))
        active = (each for each in self._loaded if each.activity == "active")
        self.socket_units = {slot: each.name for each in active for slot in each.slots}

    def states(self, filters: Mapping[str, list[Enforcer]]) -> Iterator[UnitState]:
        """`filters` are those that are running, by unit."""
        # systemd forgets stopped units, and does not know new drop-ins, so the folders are searched too.
        found = (each.unit for each in search.files_in(units.folders(user=False)))
        named, mentions_us = (
            {name for name in found if name.endswith((".service", ".socket"))},
            cache(search.mentions_us),
        )
        candidates = [
            each
            for each in self._loaded
            if not named.isdisjoint((*each.aliases, names.template(each.name))) or any(map(mentions_us, each.paths))
        ]
        known = {alias for each in self._loaded for alias in (each.name, *each.aliases)}
        candidates += [_Loaded(name) for name in named - known if not re.search(r"[@-]\.\w+$", name)]
        failed = {each.name for each in self._loaded if each.activity == "failed"}
        for each in sorted(candidates):
            if names.is_for_one_connection(each.name) or companion.is_one_or_its_cleanup(each.name):
                continue
            try:
                if state := _judge(
                    each._replace(has_failed_companion=companion.name_for(each.name) in failed), filters
                ):
                    yield state
            except units.NoSuchUnit:
                continue  # A drop-in that outlived its unit.
            except Error as error:
                yield UnitState(each.name, NOT_IN_FORCE, str(error))
