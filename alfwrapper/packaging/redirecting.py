"""Moves units over to the copy that `install` makes, from a venv or a checkout that may be deleted."""

from __future__ import annotations

import os
import re
import sys

from ..control.protect import storage, trials
from ..errors import Error, warn
from ..files import own_copy, shipped
from ..systemd import search
from . import removal

_COMMAND = re.compile(r'(?m)^(Exec\w+=\+).* -I -S -c "[^"]*alfwrapper\.cli[^"]*" .*?(?= attach --)')


def drop_ins(command: str) -> None:
    """Those that `protect` wrote, also for a trial."""
    with trials.locked():
        for file in (file for path in storage.every() for file in (path, storage.trial_path(path))):
            try:
                old = storage.read(file) or ""
            except Error as error:
                warn(str(error))
                continue
            if (new := _COMMAND.sub(lambda found: found[1] + command, old)) != old:
                storage.write(file, new)
                trials.rewrite_earlier(file, old, new)


def warn_of_other_units(command: str) -> None:
    """Those that were written by hand are not ours to edit."""
    places = {os.path.dirname(shipped.PACKAGE), os.path.dirname(sys.executable)} - {own_copy.FOLDER, "/usr/bin"}
    for _, path, text in search.files_in(folder for folder, _ in removal.folders()):
        for line in re.findall(r"(?m)^\s*Exec.*", text):
            if "alfwrapper" in line and command not in line and any(place in line for place in places):
                warn(f"{path}: this unit would not start after `pip uninstall`; make it call {command} instead")
