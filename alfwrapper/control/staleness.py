"""Whether the rules in force are still those in the files: changed files, and reloads that failed."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Callable

from ..bpf.kernel_filter import KernelFilter
from ..enforce.metadata import Metadata
from ..enforce.stored import database, ledger
from ..enforce.targets.base import RunningFilter
from ..errors import Error, printable
from ..rules.files import UNREADABLE, stamp_of
from ..systemd.origin import RULES_STAMP, Origin, stamp_rules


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


def _rules_in_force(loaded: KernelFilter) -> str:
    return f"{database.boot_id()} {loaded['table'].id}"


def record_failure(running: RunningFilter, cause: str) -> None:
    """The note holds while the same table is in force, so whatever loads new rules ends it."""
    with suppress(Error, LookupError), database.on_disk(writing=True) as store:
        note = ledger.name_of(running.loaded), _rules_in_force(running.again().loaded), time.time(), printable(cause)
        store.rows("INSERT OR REPLACE INTO failures VALUES (?, ?, ?, ?)", *note)
        store.commit()


def _failed_reloads(loaded: KernelFilter) -> list[str]:
    query = "SELECT strftime('%Y-%m-%d %H:%M', time, 'unixepoch', 'localtime'), cause FROM failures"
    with suppress(Error):
        if database.exists():
            key = ledger.name_of(loaded), _rules_in_force(loaded)
            with database.on_disk() as store:
                rows = store.rows(f"{query} WHERE name = ? AND rules = ?", *key)
            return [f"the reload at {when} failed: {cause}" for when, cause in rows]
    return []


def problems(loaded: KernelFilter, known: Metadata, stamp: Callable[[str], str]) -> Iterator[str]:
    """This reads the files that the filter names, so it is only for this user's own filters."""
    yield from _failed_reloads(loaded)
    reload = f"`alfwrapper reload {loaded.label.name}`"
    try:
        for path, is_readable in changed_files(known.origin, known.stamps, known.sets, stamp):
            if is_readable:
                yield f"{path} has changed since it was loaded; run {reload}"
            else:
                fix = f"restore it, or take it out of the rules and run {reload}"
                yield f"{path} is missing or unreadable, but what was loaded from it is still in force; {fix}"
    except (Error, OSError) as error:
        yield f"the rules can no longer be read, so a reload would fail: {error}"
    for name in known.sets:
        from ..addresses import sets

        yield from sets.problems(name, known.reading.definition(name))
