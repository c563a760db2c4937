"""Where a filter's rules come from. It is kept with the filter, so that `reload` can read them again."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from ..rules import table
from ..rules.model import Policy, Setting

if TYPE_CHECKING:
    from .units import Unit

RULES_FILE = "--rules"


class Origin(NamedTuple):
    flags: list[tuple[str, str]]  # Key and value, or RULES_FILE and a path.
    folder: str = ""
    unit: str = ""  # A name or a path.
    unit_files: tuple[str, ...] = ()
    xdp: bool = False

    def read_unit(self) -> Unit:
        return _unit(self.unit, self.unit_files)

    def settings(self) -> list[Setting]:
        folder = "" if self.folder == working_folder() else self.folder
        found = self.read_unit().settings() if self.unit else []
        for key, value in self.flags:
            if key == RULES_FILE:
                found += _rules_file(os.path.join(folder, value))
            else:
                found.append(Setting(key, value, "", folder))
        return found

    def read(self) -> Policy:
        if self.unit:
            no_rules = f"{self.read_unit().paths[0]}:1: no rules; add [X-Alfwrapper] with a line like Allow=localhost"
        else:
            no_rules = f"no rules; give some, like {'--deny-file feed.txt' if self.xdp else '--allow localhost'}"
        return table.build(self.settings(), self.xdp, no_rules)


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
    name = where if where.endswith(".socket") else f"{where}.socket"
    names = (name, name.partition("@")[0] + "@.socket")
    own = any(os.path.lexists(f"{folder}/{each}") for folder in folders(user=True) for each in names)
    return Unit(where, own and os.getuid() != 0)


def _rules_file(path: str) -> list[Setting]:
    from ..errors import Error
    from ..parsing import ini
    from . import unit_syntax

    if path.endswith((".socket", ".service")):
        found = _unit(os.path.join(".", path) if "/" not in path else path).settings()
    else:
        lines = unit_syntax.parse(ini.read_text(path), path, unit_syntax.SECTION)
        for line in lines:
            if line.section != unit_syntax.SECTION and line.key in table.RULES:
                raise Error(f"{line.place}: {line.key}= does nothing here; put it under [{unit_syntax.SECTION}]")
        kept = ini.effective(lines, unit_syntax.SECTION)
        found = [Setting(line.key, line.value, line.place, os.path.dirname(path)) for line in kept]
    if not found:
        raise Error(f"{path}:1: no rules; add [{unit_syntax.SECTION}] with a line like Allow=localhost")
    return found
