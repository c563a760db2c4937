"""Updates sets, and reloads the filters that have an older version of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..addresses.sets import store, updating
from ..addresses.sets.definition import Definition, read_definition
from ..addresses.sets.updating import Task
from ..errors import Error, warn
from ..rules.files import stamp_of
from .set_usage import filters_with_sets, sets_in_use


class Report(NamedTuple):
    failed: bool
    text: str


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
    current = {definition.name: _stamps(definition) for definition in definitions}
    for each, known in filters_with_sets():
        loaded = {(_in_any_store(path), str(stamp)) for path, stamp in known.stamps.items()}
        if all(current.get(name, set()) <= loaded for name in known.sets):
            continue
        from .reloading import Caution, reload_together  # Most runs of the timer reload nothing.

        try:
            policy = reload_together([each], Caution.UNATTENDED)
        except (Error, OSError) as error:
            if is_last:
                yield Report(True, f"{each.name} was not reloaded: {error}")
            continue
        for warning in policy.warnings:
            warn(f"{each.name}: {warning}")
        yield Report(False, f"{each.name}: reloaded; address entries: {policy.entries}")


def _update(definitions: list[Definition], only_due: bool, accept: bool) -> Iterator[Report]:
    with store.locked():
        tasks = [Task(definition, source) for definition in definitions for source in definition.fetched_sources]
        tasks = [task for task in tasks if not only_due or updating.is_due(task)]
        remaining = len(tasks)
        for batch in updating.update(tasks, accept):
            yield from (Report(outcome.failed, f"{outcome.task}: {outcome.message}") for outcome in batch)
            if remaining := remaining - len(batch):
                yield from _reload_outdated(definitions, is_last=False)
        yield from _reload_outdated(definitions, is_last=True)


def update_named(names: list[str], accept: bool) -> Iterator[Report]:
    """Fetch these sets now, whether or not they are due or in use."""
    definitions = [read_definition(name) for name in dict.fromkeys(names)]
    for definition in definitions:
        if not definition.fetched_sources:
            yield Report(False, f"@{definition.name}: nothing to fetch; `alfwrapper reload --all` applies an edit")
    if fetched := [definition for definition in definitions if definition.fetched_sources]:
        yield from _update(fetched, False, accept)


def update_due() -> Iterator[Report]:
    definitions = []
    for name in sets_in_use():
        try:
            definitions.append(read_definition(name))
        except Error as error:
            yield Report(True, str(error))
    if any(definition.fetched_sources for definition in definitions):
        yield from _update(definitions, True, False)
