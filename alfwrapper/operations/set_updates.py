"""Updates sets, and reloads the filters that have an older version of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..errors import Error, warn
from ..sets import store, updating
from ..sets.definition import Definition, read_definition
from ..sets.ledger import Ledger, version_of
from ..sets.updating import Task
from .reloading import reload
from .set_usage import filters_with_sets, sets_in_use


class Report(NamedTuple):
    failed: bool
    text: str


def _reload_outdated(definitions: list[Definition], baseline: dict[str, str], is_last: bool) -> Iterator[Report]:
    """Only the last pass reports a failure, because an earlier one may lack a source that is still being fetched."""
    ledger, seen = Ledger(), set()
    current = {definition.name: version_of(definition) for definition in definitions}
    for each, names in filters_with_sets():
        key = str(each.loaded.id)
        seen.add(key)
        versions = ledger.filters[key] = ledger.versions_in(key, names)
        wanted = {name: current.get(name, versions[name]) for name in names}
        if wanted == versions:
            continue
        try:
            policy = reload(each, False)
        except (Error, OSError) as error:
            if is_last:
                ledger.failures[key] = f"{each.name} was not reloaded: {error}"
                yield Report(True, ledger.failures[key])
            continue
        ledger.filters[key] = wanted
        ledger.failures.pop(key, None)
        for warning in policy.warnings:
            warn(f"{each.name}: {warning}")
        yield Report(False, f"{each.name}: reloaded; address entries: {policy.entries}")
    ledger.filters = {key: ledger.filters[key] for key in seen}
    ledger.failures = {key: text for key, text in ledger.failures.items() if key in seen}
    ledger.baseline.update(baseline)
    ledger.save()


def _update(definitions: list[Definition], only_due: bool, accept: bool) -> Iterator[Report]:
    with store.locked():
        baseline = {definition.name: version_of(definition) for definition in definitions}
        tasks = [Task(definition, source) for definition in definitions for source in definition.fetched_sources]
        tasks = [task for task in tasks if not only_due or updating.is_due(task)]
        remaining = len(tasks)
        for batch in updating.update(tasks, accept):
            yield from (Report(outcome.failed, f"{outcome.task}: {outcome.message}") for outcome in batch)
            if remaining := remaining - len(batch):
                yield from _reload_outdated(definitions, baseline, is_last=False)
        yield from _reload_outdated(definitions, baseline, is_last=True)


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
    if store.stored_names() or any(definition.fetched_sources for definition in definitions):
        yield from _update(definitions, True, False)
