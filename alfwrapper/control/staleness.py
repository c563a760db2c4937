"""Whether the rules in force are still those in the files: changed files, and reloads that failed."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Callable

from ..bpf.kernel_filter import KernelFilter
from ..enforce import files
from ..enforce.metadata import Metadata
from ..errors import Error
from ..rules.files import UNREADABLE, stamp_of
from ..systemd.origin import RULES_STAMP, Origin, stamp_rules

_FAILURE_VERSION = 1


def changed_files(
    origin: Origin, stamps: dict[str, object], sets: list[str], stamp: Callable[[str], str] = stamp_of
) -> Iterator[tuple[str, bool]]:
    """Each file that differs from its stamp, and whether it can still be read. Raises Error for broken rules."""
    for path, loaded in stamps.items():
        if path != RULES_STAMP and (current := stamp(path)) != loaded:
            yield path, current != UNREADABLE
    if isinstance(loaded_rules := stamps.get(RULES_STAMP), dict):
        current_rules = stamp_rules(origin.settings())
        have_only_moved = sorted(loaded_rules.values()) == sorted(current_rules.values())  # As by `protect --confirm`.
        for path in sorted({*loaded_rules, *current_rules}):
            if not have_only_moved and loaded_rules.get(path) != current_rules.get(path):
                yield path, os.path.exists(path)
    for name in sets:
        from ..addresses.sets.definition import read_definition

        with suppress(Error):  # The set's own problems say so.
            if (path := os.path.abspath(read_definition(name).path)) not in stamps:
                yield path, True  # It hides the set that was loaded.


def _table_identity(loaded: KernelFilter) -> list[object]:
    """A user's notes outlast a reboot, after which the kernel's ids start again."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return [file.read().strip(), loaded["table"].id]


def record_failure(loaded: KernelFilter, cause: str) -> None:
    """The note holds while the same table is in force, so whatever loads new rules ends it."""
    with suppress(OSError):
        note = {"version": _FAILURE_VERSION, "table": _table_identity(loaded), "time": time.time(), "cause": cause}
        files.write_whole(files.note_path(loaded, "failed"), json.dumps(note).encode())


def _failed_reload(loaded: KernelFilter) -> Iterator[str]:
    with suppress(OSError, ValueError, LookupError, TypeError), open(files.note_path(loaded, "failed")) as file:
        note = json.load(file)
        if note["version"] == _FAILURE_VERSION and note["table"] == _table_identity(loaded):
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(note["time"]))
            yield f"the reload at {when} failed: {note['cause']}"


def problems(loaded: KernelFilter, known: Metadata, stamp: Callable[[str], str]) -> Iterator[str]:
    """This reads the files that the filter names, so it is only for this user's own filters."""
    yield from _failed_reload(loaded)
    reload = f"`alfwrapper reload {loaded.label.name}`"
    try:
        for path, is_readable in changed_files(known.origin, known.stamps, known.sets, stamp):
            if is_readable:
                yield f"{path} has changed since it was loaded; run {reload}"
            else:
                fix = f"restore it, or take it out of the rules and run {reload}"
                yield f"{path} is missing or unreadable, but what was loaded from it is still in force; {fix}"
    except (Error, OSError) as error:
        yield f"the rules can no longer be read, so the next start would fail: {error}"
    for name in known.sets:
        from ..addresses import sets

        yield from sets.problems(name)
