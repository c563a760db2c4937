"""Where a filter's rules come from. It is kept with the filter, so that `reload` can read them again."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from .. import shipped
from ..errors import Error
from ..parsing.ports import Ports
from ..rules import building, table
from ..rules.files import FileReader, is_stream
from ..rules.model import Policy, Setting

if TYPE_CHECKING:
    from .units import Unit

RULES_FILE, PORTS = "--rules", table.SECTIONS.flag
RULES_STAMP = "rules"  # The one key of FileReader.stamps that is not a path.


class Origin(NamedTuple):
    flags: list[tuple[str, str]]  # Key and value, or RULES_FILE and a path, or PORTS and ports.
    folder: str = ""
    unit: str = ""  # A name or a path.
    unit_files: tuple[str, ...] = ()
    xdp: bool = False

    def read_unit(self) -> Unit:
        return _unit(self.unit, self.unit_files)

    def settings(self) -> list[Setting]:
        folder = "" if self.folder == working_folder() else self.folder
        found = _unit_settings(self.read_unit()) if self.unit else []
        for (key, value), ports in _with_ports(self.flags):
            given = _rules_file(os.path.join(folder, value)) if key == RULES_FILE else [Setting(key, value, "", folder)]
            found += [_for_ports(_with_shipped_filter(setting, folder), ports) for setting in given]
        if any(table.RULES[each.key].is_outgoing and not each.place for each in found):
            # A dry run that was asked for beside outgoing rules holds for those too.
            found += [
                each._replace(ports="") for each in found if each.key == "DryRun" and each.ports and not each.place
            ]
        return found

    def read(self, files: FileReader | None = None) -> Policy:
        if self.unit:
            no_rules = f"{self.read_unit().paths[0]}:1: no rules; add [X-Alfwrapper] with a line like Allow=localhost"
        else:
            no_rules = f"no rules; give some, like {'--deny-file feed.txt' if self.xdp else '--allow localhost'}"
        files, settings = files or FileReader(), self.settings()
        if self.can_be_read_again:
            files.stamps[RULES_STAMP] = stamp_rules(settings)
        policy = building.build(settings, self.xdp, no_rules, files)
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
        if setting.place:
            path = os.path.abspath(setting.place.rpartition(":")[0])
            stamps[path] = crc32(ascii((setting.key, setting.value, setting.ports)).encode(), stamps.get(path, 0))
    return stamps


def _unit_settings(unit: Unit) -> list[Setting]:
    """A socket unit with no rules of its own may attach those of its service."""
    from .checks import lender

    return (unit if unit.rule_lines() else lender(unit) or unit).settings()


def _with_ports(flags: list[tuple[str, str]]) -> Iterator[tuple[tuple[str, str], str]]:
    """Each rule with the ports that it is for. --port starts a section, or else stands after all rules."""
    groups = [list(group) for _, group in groupby(flags, lambda flag: flag[0] == PORTS)]
    if len(groups) == 2 and groups[1][0][0] == PORTS:
        groups.reverse()
    if len(groups) > 1 and (len(groups) % 2 or groups[0][0][0] != PORTS):
        raise Error(f"it is unclear which rules {PORTS} is for; put each {PORTS} before its rules, or use {RULES_FILE}")
    ports = ""
    for group in groups:
        if group[0][0] != PORTS:
            yield from ((flag, ports) for flag in group)
            continue
        text = " ".join(value for _, value in group)
        try:
            ports = str(Ports.parse(text))
        except ValueError as error:
            raise Error(f"{PORTS} {text[:200]}: {error}") from None


def _for_ports(setting: Setting, ports: str) -> Setting:
    if ports and setting.ports:
        raise Error(f"{setting.place}: this file names its ports itself; leave out {PORTS}")
    return setting._replace(ports=ports) if ports and not table.RULES[setting.key].is_outgoing else setting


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
    names = (name, f"{name.partition('@')[0]}@.{name.rpartition('.')[2]}")
    own = any(os.path.lexists(f"{folder}/{each}") for folder in folders(user=True) for each in names)
    return Unit(where, own and os.getuid() != 0)


def _rules_file(path: str) -> list[Setting]:
    from ..parsing import ini
    from . import unit_syntax

    if path.endswith((".socket", ".service")):
        found = _unit(os.path.join(".", path) if "/" not in path else path).settings()
    else:
        lines = unit_syntax.parse(ini.read_text(path), path, unit_syntax.SECTION)
        for line in lines:
            if not unit_syntax.is_ours(line.section) and line.key in table.RULES:
                raise Error(f"{line.place}: {line.key}= does nothing here; put it under [{unit_syntax.SECTION}]")
        found = [unit_syntax.setting(line, line.value) for line in unit_syntax.rule_lines(lines)]
    if not found:
        raise Error(f"{path}:1: no rules; add [{unit_syntax.SECTION}] with a line like Allow=localhost")
    return found
