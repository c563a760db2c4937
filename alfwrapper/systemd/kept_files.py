"""The rules files that `protect` keeps for the targets that are no units. An admin may edit them.

A trial's file is under /run, so a reboot ends it. While it is there, it is read in place of the permanent one.
"""

from __future__ import annotations

import os

from ..errors import Error
from ..files.storage import SYSTEM_RUNTIME
from ..rules.model import Setting

FOLDER, FORMAT = "/etc/alfwrapper", 1
MACHINE_FILE = f"{FOLDER}/machine.rules"


def path_of(target: str) -> str:
    """From "machine" or "container:NAME". It is empty for a unit."""
    if target.startswith("container:"):
        return f"{FOLDER}/containers/{target.partition(':')[2]}.rules"
    return MACHINE_FILE if target == "machine" else ""


def target_of(path: str) -> str:
    """It is empty for a unit's drop-in."""
    if path.startswith(f"{FOLDER}/containers/"):
        return f"container:{os.path.basename(path).removesuffix('.rules')}"
    return "machine" if path == MACHINE_FILE else ""


def targets() -> list[str]:
    """Those that have a file, if only on trial. The machine is first."""
    from glob import glob

    patterns = (MACHINE_FILE, path_of("container:*"))
    tried = (FOLDER + path.removeprefix(trial_path(FOLDER)) for each in patterns for path in glob(trial_path(each)))
    paths = {*tried, *(path for each in patterns for path in glob(each))}
    return sorted(map(target_of, paths), key=lambda name: (name != "machine", name))


def trial_path(path: str) -> str:
    return f"{SYSTEM_RUNTIME}/on-trial{path.removeprefix(FOLDER)}"


def read(path: str) -> str:
    from ..files import ini
    from . import unit_syntax

    text = ini.read_text(path)
    unit_syntax.require_format(text, path, FORMAT)
    return text


def settings_in(text: str, path: str, place: str = "") -> list[Setting]:
    """`place` is the file that the text is from, if that is not `path`."""
    from . import unit_syntax

    lines = unit_syntax.parse(text, place or path, unit_syntax.SECTION)
    for line in (each for each in lines if not unit_syntax.is_ours(each.section)):
        raise Error(f"{line.place}: {line.key}= does nothing here; put it under [{unit_syntax.SECTION}]")
    if not lines:
        raise Error(f"{place or path}:1: the file is empty; restore it, or write [{unit_syntax.SECTION}] and the rules")
    found = unit_syntax.settings(lines)
    return [each._replace(folder=os.path.dirname(path)) for each in found]


def settings(path: str) -> list[Setting]:
    in_force = trial if os.path.exists(trial := trial_path(path)) else path
    return settings_in(read(in_force), path, in_force)


def exists(path: str) -> bool:
    return os.path.lexists(path) or os.path.lexists(trial_path(path))
