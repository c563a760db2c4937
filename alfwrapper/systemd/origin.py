"""Where a filter's rules come from. It is kept with the filter, so that `reload` can read them again."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from ..addresses.ports import Ports
from ..errors import Error
from ..files import shipped
from ..rules import building, table
from ..rules.files import FileReader, is_stream
from ..rules.model import Policy, Setting
from . import kept_files
from .names import template

if TYPE_CHECKING:
    from ..containers.source import Source
    from .units import Unit

RULES_FILE, PORTS = "--rules", table.SECTIONS.flag
# `protect` keeps the rules of the machine and of containers in files of its own, which a trial can hide.
KEPT_FILE, MACHINE = "--kept-file", "--machine"
OPENS_NOTHING = "--opens-nothing"  # Root has not given these rules, so the machine's filter stays closed for them.
CONTAINER = "--container"  # The only flag of a container's filter. Its value is a Source.
_MARKS = (MACHINE, OPENS_NOTHING)
TRIAL_FOLDER = "/run/systemd/system.control"  # For the drop-ins of `protect --try`.
RULES_STAMP = "rules"  # The one key of FileReader.stamps that is not a path.


class Origin(NamedTuple):
    flags: list[tuple[str, str]]  # Key and value, or RULES_FILE and a path, or PORTS and ports, and so on.
    folder: str = ""
    unit: str = ""  # A name or a path.
    unit_files: tuple[str, ...] = ()
    xdp: bool = False

    @property
    def is_machine(self) -> bool:
        return any(key == MACHINE for key, _ in self.flags)

    @property
    def is_kept(self) -> bool:
        return any(key in (KEPT_FILE, CONTAINER) for key, _ in self.flags)

    @property
    def container(self) -> Source | None:
        for value in (value for key, value in self.flags if key == CONTAINER):
            from ..containers.source import Source

            return Source.from_json(value)
        return None

    def read_unit(self) -> Unit:
        return _unit(self.unit, self.unit_files)

    def settings(self, parsed: Unit | None = None) -> list[Setting]:
        if source := self.container:
            path = kept_files.path_of(source.container.unit)
            return source.settings(kept_files.settings(path) if kept_files.exists(path) else None)
        folder = "" if self.folder == working_folder() else self.folder
        found = _unit_settings(parsed or self.read_unit()) if self.unit else []
        for flags, ports in _sections([flag for flag in self.flags if flag[0] not in _MARKS]):
            given = []
            for key, value in flags:
                if key == KEPT_FILE:
                    given += kept_files.settings(value)
                elif key == RULES_FILE:
                    given += _rules_file(os.path.join(folder, value))
                else:
                    given.append(Setting(key, value, "", folder))
            found += _for_ports([_with_shipped_filter(setting, folder) for setting in given], ports)
        return found

    def slots(self, parsed: Unit | None = None) -> set[int] | None:
        """The ports of its socket unit, if the rules are in one."""
        from .checks import own_slots

        return own_slots(parsed or self.read_unit()) if self.unit else None

    def read(
        self, files: FileReader | None = None, slots: set[int] | None = None, earlier: list[Setting] | None = None
    ) -> Policy:
        """`slots` are the ports of the sockets that the rules are for. `earlier` settings replace the present ones."""
        no_rules = f"no rules; give some, like {'--deny-file feed.txt' if self.xdp else '--allow localhost'}"
        unit = self.read_unit() if self.unit and not earlier else None
        files, settings = files or FileReader(), self.settings(unit) if earlier is None else earlier
        if unit:
            slots = self.slots(unit)
            no_rules = f"{unit.paths[0]}:1: no rules; add [X-Alfwrapper] with a line like Allow=localhost"
        if self.can_be_read_again:
            files.stamps.setdefault(RULES_STAMP, stamp_rules(settings))
        policy = building.build(settings, self.xdp, no_rules, files, slots, bool(earlier), self.is_machine)
        for address_set in policy.address_sets.values():
            for path in address_set.files:
                files.stamp(path)
        if os.path.isfile(policy.filter):
            files.stamp(policy.filter)
        return policy

    @property
    def can_be_read_again(self) -> bool:
        return not any(key == RULES_FILE and is_stream(os.path.join(self.folder, value)) for key, value in self.flags)


def stamp_rules(settings: list[Setting]) -> dict[str, int]:
    """A checksum of the rules in each file. Comments, and the rest of a unit, may change freely."""
    from zlib import crc32

    stamps: dict[str, int] = {}
    for setting in settings:
        if setting.place and not setting.is_gap:
            path = os.path.abspath(setting.place.rpartition(":")[0])
            stamps[path] = crc32(ascii((setting.key, setting.value, setting.ports)).encode(), stamps.get(path, 0))
    return stamps


def confirmed_path(path: str) -> str:
    """Where `protect --confirm` has moved a trial's file. It is empty for any other file, and during the trial."""
    folders = {TRIAL_FOLDER: "/etc/systemd/system", kept_files.trial_path(kept_files.FOLDER): kept_files.FOLDER}
    for tried, permanent in folders.items():
        if path.startswith(f"{tried}/") and not os.path.lexists(path):
            return moved if os.path.lexists(moved := permanent + path.removeprefix(tried)) else ""
    return ""


def _unit_settings(unit: Unit) -> list[Setting]:
    """A socket unit with no rules of its own may attach those of its service."""
    from .checks import lender

    return (unit if unit.rule_lines() else lender(unit) or unit).settings()


def _is_outgoing(key: str) -> bool:
    return key in table.RULES and table.RULES[key].is_outgoing


def _sections(flags: list[tuple[str, str]]) -> Iterator[tuple[list[tuple[str, str]], str]]:
    """Groups of rules, each with its ports. --port starts a section, or else stands after all rules."""
    groups = [list(group) for _, group in groupby(flags, lambda flag: flag[0] == PORTS)]
    if len(groups) == 2 and groups[1][0][0] == PORTS:
        groups.reverse()
    if len(groups) == 1 or (groups and all(_is_outgoing(key) for key, _ in groups[0])):
        yield [flag for flag in groups.pop(0) if flag[0] != PORTS], ""
    if len(groups) % 2 or (groups and groups[0][0][0] != PORTS):
        raise Error(f"it is unclear which rules {PORTS} is for; put each {PORTS} before its rules, or use {RULES_FILE}")
    for named, rules in zip(groups[::2], groups[1::2]):
        text = " ".join(value for _, value in named)
        try:
            ports = str(Ports.parse(text))
        except ValueError as error:
            raise Error(f"{PORTS} {text[:200]}: {error}") from None
        yield rules, ports


def _for_ports(settings: list[Setting], ports: str) -> list[Setting]:
    """Outgoing rules stay in the plain section. A dry run that stands beside them holds for them too."""
    if not ports:
        return settings
    for setting in (each for each in settings if each.ports):
        raise Error(f"{setting.place}: this file names its ports itself; leave out {PORTS}")
    keys = {setting.key for setting in settings if not setting.is_gap}
    if not any(map(_is_outgoing, keys)):
        return [setting._replace(ports=ports) for setting in settings]
    if all(_is_outgoing(key) or key == "DryRun" for key in keys):
        fix = f"put a destination's port in the rule, like --connect-allow '10.1.0.5 port {ports}'"
        raise Error(f"{PORTS} {ports} is for incoming rules, and has none; {fix}")
    placed = [each if _is_outgoing(each.key) else each._replace(ports=ports) for each in settings]
    return placed + [each for each in settings if each.key == "DryRun"]


def _with_shipped_filter(setting: Setting, first_folder: str) -> Setting:
    """`--filter subnets.c` meant the shipped file, unless the folder of the first start had one of that name."""
    subfolder, name = os.path.split(setting.value)
    is_candidate = setting.key == "Filter" and subfolder in ("", "filters") and setting.folder == first_folder != ""
    if not is_candidate or os.path.lexists(os.path.join(first_folder, setting.value)):
        return setting
    filters = shipped.folder("filters")
    if not os.path.isfile(os.path.join(filters, name)):
        return setting
    return setting._replace(folder=os.path.dirname(filters) if subfolder else filters)


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/nonexistent"


def _unit(where: str, known: tuple[str, ...] = ()) -> Unit:
    """Root means the system's units. Other users mean their own, then the system's."""
    from .units import Unit, folders

    if known or "/" in where:
        folder = os.path.dirname(os.path.abspath(known[0] if known else where))
        return Unit(where, folder in folders(user=True), known)
    name = where if where.endswith((".socket", ".service")) else f"{where}.socket"
    names = (name, template(name))
    own = any(os.path.lexists(f"{folder}/{each}") for folder in folders(user=True) for each in names)
    return Unit(where, own and os.getuid() != 0)


def _rules_file(path: str) -> list[Setting]:
    from ..files import ini
    from . import unit_syntax

    if path.endswith((".socket", ".service")):
        found = _unit(os.path.join(".", path) if "/" not in path else path).settings()
    else:
        lines = unit_syntax.parse(ini.read_text(path), path, unit_syntax.SECTION)
        for line in lines:
            if not unit_syntax.is_ours(line.section) and line.key in table.RULES:
                raise Error(f"{line.place}: {line.key}= does nothing here; put it under [{unit_syntax.SECTION}]")
        found = unit_syntax.settings(lines)
    if all(setting.is_gap for setting in found):
        raise Error(f"{path}:1: no rules; add [{unit_syntax.SECTION}] with a line like Allow=localhost")
    return found
