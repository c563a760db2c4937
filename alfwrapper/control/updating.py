"""Updates sets, and reloads the filters that have an older version of them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..addresses.sets import health, store, updating
from ..addresses.sets.definition import NAME, Definition, read_definition
from ..addresses.sets.updating import Task
from ..bpf import backends
from ..enforce import metadata, running
from ..enforce.targets.base import RunningFilter
from ..errors import Error, warn
from ..rules.files import stamp_of
from ..systemd import search, units
from .apply import Caution

_RULES_FILES = ("/etc/alfwrapper/*.rules", "/etc/alfwrapper/containers/*.rules")


class Report(NamedTuple):
    failed: bool
    text: str


def _with_sets(filters: Iterable[RunningFilter]) -> Iterator[metadata.Metadata]:
    for each in filters:
        with suppress(Error):  # `status` reports a filter that cannot be read.
            if each.is_own and (known := metadata.read(each.loaded)).sets:
                yield known


def _named_in_files() -> set[str]:
    is_user = os.geteuid() != 0
    texts = [each.text for each in search.files_in(units.folders(is_user))]
    rules_files = [] if is_user else [path for pattern in _RULES_FILES for path in glob.glob(pattern)]
    home = os.path.expanduser("~" if is_user else "~root")
    for text in texts:
        rules_files += re.findall(r"""--rules[ =]+["']?([^\s"']+)""", text.replace("%h", home))
    return set(re.findall(rf"(?<![\w.-])@({NAME})", "\n".join([*texts, *map(search.settings_in, rules_files)])))


def _running_sets() -> set[str]:
    return {name for known in _with_sets(running.own()) for name in known.sets}


def _waiting_sets(used: set[str]) -> set[str]:
    """Those of stopped services, which must not start with an old copy."""
    others = set(store.stored_names()) - used
    return others and others & _named_in_files()


def problems_of_waiting_sets() -> list[str]:
    """No running filter reports these."""
    return [problem for name in sorted(_waiting_sets(_running_sets())) for problem in health.problems(name)]


def _in_force(known: metadata.Metadata, names: Collection[str]) -> Iterator[Definition]:
    """Those of these sets that a filter has, as they were loaded."""
    for name in (name for name in known.sets if name in names):
        with suppress(Error):
            yield known.reading.definition(name) or read_definition(name)


def _with_loaded(definitions: list[Definition], names: Collection[str]) -> list[Definition]:
    """Both are fetched: what the files say, for the next reload, and what running filters have until then."""
    loaded = (each for known in _with_sets(running.own()) for each in _in_force(known, names))
    return list({(each.name, each.text): each for each in (*loaded, *definitions)}.values())


def _in_any_store(path: str) -> tuple[str, ...]:
    """A user's filter may have read root's copy or the user's own, and it does not matter which."""
    return tuple(path.split("/")[-2:])


def _stamps(definition: Definition) -> set[tuple[tuple[str, ...], str]]:
    copies = [store.newest(definition, source) for source in definition.fetched_sources]
    return {(_in_any_store(copy.path), stamp_of(copy.path)) for copy in copies if copy.exists}


def _reload_outdated(definitions: list[Definition], is_last: bool) -> Iterator[Report]:
    """Each filter records which copies it has, so a reload that failed or was interrupted is tried again.

    Only the last pass reports a failure, because an earlier one may lack a source that is still being fetched.
    """
    names = {definition.name for definition in definitions}

    def is_current(known: metadata.Metadata) -> bool:
        loaded = {(_in_any_store(path), str(stamp)) for path, stamp in known.stamps.items()}
        return all(_stamps(each) <= loaded for each in _in_force(known, names))

    for group in running.groups() if backends.for_finding() else ():
        if all(map(is_current, _with_sets(group))):
            continue
        from .reloading import reload_together  # Most runs of the timer reload nothing.

        try:
            policy = reload_together(group, Caution.UNATTENDED)
        except (Error, OSError) as error:
            if is_last:
                yield Report(True, f"{group[0].name} was not reloaded: {error}")
            continue
        for warning in policy.warnings:
            warn(f"{group[0].name}: {warning}")
        yield from (Report(False, f"{each.name}: reloaded; address entries: {policy.entries}") for each in group)


def _update(definitions: list[Definition], only_due: bool, accept: bool) -> Iterator[Report]:
    with store.locked():
        every = (Task(definition, source) for definition in definitions for source in definition.fetched_sources)
        tasks = list({store.Stored(*task).path: task for task in every}.values())
        waiting = [task for task in tasks if only_due and not updating.is_due(task)]
        # Otherwise the timer's service would look healthy while it waits to try a failed source again.
        yield from (Report(True, f"{task}: {cause}") for task in waiting if (cause := health.source_problem(*task)))
        tasks = [task for task in tasks if task not in waiting]
        remaining = len(tasks)
        for batch in updating.update(tasks, accept):
            yield from (Report(outcome.failed, f"{outcome.task}: {outcome.message}") for outcome in batch)
            if remaining := remaining - len(batch):
                yield from _reload_outdated(definitions, is_last=False)
        yield from _reload_outdated(definitions, is_last=True)


def update_named(names: list[str], accept: bool) -> Iterator[Report]:
    """Fetch these sets now, whether or not they are due or in use."""
    in_files = [read_definition(name) for name in dict.fromkeys(names)]
    definitions = _with_loaded(in_files, names)
    for definition in in_files:
        if not definition.fetched_sources:
            yield Report(False, f"@{definition.name}: nothing to fetch; `alfwrapper reload --all` applies an edit")
        elif sum(each.name == definition.name for each in definitions) > 1:
            yield Report(False, f"@{definition.name}: its file was edited; `alfwrapper reload --all` applies that")
    if fetched := [definition for definition in definitions if definition.fetched_sources]:
        yield from _update(fetched, False, accept)


def update_due() -> Iterator[Report]:
    definitions = []
    for name in sorted((used := _running_sets()) | _waiting_sets(used)):
        try:
            definitions.append(read_definition(name))
        except Error as error:
            yield Report(True, str(error))
    if fetched := [definition for definition in _with_loaded(definitions, used) if definition.fetched_sources]:
        yield from _update(fetched, True, False)
