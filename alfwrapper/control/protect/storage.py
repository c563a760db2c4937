"""The files that `protect` writes: drop-ins, and the rules files of systemd/kept_files.py.

A trial's drop-in has the name of the permanent one, in a folder that systemd prefers and that a reboot empties.
So it hides the permanent one, which stays untouched until the trial is confirmed.
"""

from __future__ import annotations

import os
from glob import glob

from ...errors import Error
from ...files.storage import LaterVersion, runtime_path, write_whole
from ...rules import table
from ...systemd import kept_files, unit_syntax
from ...systemd.origin import TRIAL_FOLDER
from .drop_ins import FOLDER, FORMAT, NOTICE

HIDDEN = f"{NOTICE}# A trial does without the drop-in of this name.\n"


def trial_path(path: str) -> str:
    return kept_files.trial_path(path) if kept_files.target_of(path) else TRIAL_FOLDER + path.removeprefix(FOLDER)


def undo_mark(name: str) -> str:
    """An empty file is there while --undo runs. If that is killed, a target's filters can outlast its other files."""
    return runtime_path(f"undoing/{name}")


def _read_rules_file(path: str) -> str | None:
    """One that is no text can still be replaced or removed."""
    try:
        return kept_files.read(path) if os.path.lexists(path) else None
    except LaterVersion:
        raise
    except Error:
        return "(This file could not be read.)\n"


def read(path: str) -> str | None:
    if path.endswith(".rules"):
        return _read_rules_file(path)
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            text = file.read()
    except FileNotFoundError:
        return None
    if not text.startswith(NOTICE):
        raise Error(f"{path}: `protect` did not write this, and leaves it alone; move it away")
    unit_syntax.require_format(text, path, FORMAT)
    return text


def read_in_force(path: str) -> str | None:
    """The trial's text if there is one, or else the permanent one."""
    text = read(trial_path(path)) or read(path)
    return None if text == HIDDEN else text


def every() -> list[str]:
    """All drop-ins that `protect` has written, by permanent path. That includes those which only a trial has."""
    found = set()
    for folder in (FOLDER, TRIAL_FOLDER):
        for path in glob(f"{folder}/*.d/alfwrapper*.conf"):
            try:
                is_ours = bool(read(path))
            except Error as error:
                is_ours = isinstance(error, LaterVersion)  # Any other is the admin's own.
            if is_ours:
                found.add(FOLDER + path.removeprefix(folder))
    return sorted(found)


def write(path: str, text: str | None) -> None:
    """None removes the file. One that holds a secret is for root alone."""
    folder = os.path.dirname(path)
    if text is None:
        if os.path.lexists(path):
            os.unlink(path)
            if not os.listdir(folder) and folder != kept_files.FOLDER:
                os.rmdir(folder)
        return
    secret = any(f"\n{rule.key}=" in text for rule in table.RULES.values() if rule.secret)
    write_whole(path, text.encode("utf-8", "surrogateescape"), 0o600 if secret else 0o644)


def write_permanent(path: str, text: str | None) -> None:
    """It also removes the trial's file, which would hide it."""
    if read(path) != text:
        write(path, text)
    write(trial_path(path), None)


def write_trial(path: str, text: str | None) -> None:
    write(trial_path(path), HIDDEN if text is None and os.path.lexists(path) else text)
