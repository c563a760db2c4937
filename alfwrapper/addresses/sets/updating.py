"""Fetches sources side by side, and stores each good result. The caller holds store.locked()."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from ...errors import Error
from ..prefixes import parse_address
from . import guards, health, hosts, store
from .definition import Definition, Source, read_definition
from .fetching import Answer, Failure, Fetch
from .sources import HOUR, LOCATIONS, MINUTE
from .store import Copy, State, Stored

_MAX_WORKERS = 16
_BATCH_SECONDS = 5  # How long a result waits for others, so that they share one reload.


class Task(NamedTuple):
    definition: Definition
    source: Source

    def __str__(self) -> str:
        return f"@{self.definition.name}: {self.source}"


class Outcome(NamedTuple):
    task: Task
    failed: bool
    message: str


def is_due(task: Task) -> bool:
    stored, now, refresh = store.newest(*task), time.time(), task.source.refresh
    if any(deadline <= now for deadline in stored.state.leaving.values()):
        return True
    if failed := store.failure(*task):
        # Publishers block clients that retry too often. But without a copy, a service cannot start.
        wait = max(failed.retry_after, min(refresh, HOUR if stored.exists else 5 * MINUTE))
        return not 0 <= now - failed.attempted < wait
    is_fresh = 0 <= now - stored.state.succeeded < refresh
    return not is_fresh or stored.copy() is None or bool(health.old_data(task.source, stored.state))


def _save(stored: Stored, copy: Copy, state: State) -> str:
    is_changed, count = copy != stored.copy(), copy.rows.count(b"\n")
    if is_changed:
        stored.write_copy(copy)
    stored.write_state(state._replace(attempted=time.time(), digest=copy.digest, entries=count))
    return f"updated; entries: {count:,}" if is_changed else "unchanged"


def _store_host(task: Task, fetch: Fetch) -> str:
    """A failed lookup changes the copy too, because addresses lapse."""
    known, now, may_be_empty = store.newest(*task), time.time(), task.source.may_be_empty
    try:
        answer = fetch.answer()
        lookup = hosts.Lookup(list(map(parse_address, (answer.body or b"").decode().split())), answer.unanswered)
        problem = hosts.problem(lookup, may_be_empty)
    except (Error, ValueError) as error:
        lookup, problem = hosts.Lookup([], [4, 6]), str(error)
    if (last := known.copy()) is None and problem and not lookup.addresses:
        raise Error(problem)
    last = last or Copy(b"")
    before = hosts.Addresses(last.rows.decode().split(), list(last.lapsed), known.state.leaving)
    after = hosts.follow(before, lookup, may_be_empty, now)
    rows = "".join(f"{address}\n" for address in sorted(after.current, key=parse_address)).encode()
    state = State(succeeded=known.state.succeeded if problem else now, problem=problem, leaving=after.leaving)
    message = _save(Stored(*task), Copy(rows, lapsed=tuple(sorted(after.lapsed))), state)
    if problem:
        raise Error(problem)
    return message


def _store_list(task: Task, answer: Answer, accept: bool) -> str:
    stored, now = Stored(*task), time.time()
    if answer.body is None:
        stored.write_state(stored.state._replace(attempted=now, succeeded=now, problem="", retry_after=0.0))
        return "unchanged"
    copy = Copy(answer.body, answer.verdict, answer.ended)
    facts = answer.facts._replace(succeeded=now, digest=copy.digest, selection=task.source.selection)
    if task.source.key == "URL":
        facts = facts._replace(url_digest=store.url_digest(task.source))
    if too_old := health.old_data(task.source, facts):
        raise Error(too_old)
    if not accept and facts.data_date < store.newest(*task).state.data_date:
        fix = f"if that is right, run `alfwrapper update --accept {task.definition.name}`"
        raise Error(f"the location data is older than that of the stored copy; {fix}")
    guards.check(*task, copy, facts, accept)
    return _save(stored, copy, facts)


def _finish(task: Task, fetch: Fetch, accept: bool, no_database: Failure | None) -> Outcome:
    """`no_database` says why the source had to make do with the location data that was there."""
    try:
        with closing(fetch):
            Stored(*task).require_known_version()
            is_host = task.source.key == "Host"
            message = _store_host(task, fetch) if is_host else _store_list(task, fetch.answer(), accept)
        store.remove_unused(task.definition)
        if not no_database or task.source.accept_old_data:
            return Outcome(task, False, f"{message}; {no_database}" if no_database else message)
        problem = str(no_database)
        retry_after = no_database.retry_after
    except Error as error:
        problem = f"{error}; {no_database}" if no_database else str(error)
        retry_after = cause.retry_after if isinstance(cause := no_database or error, Failure) else 0.0
    with suppress(Error):  # If even this fails, the source is soon reported as overdue.
        Stored(*task).write_failure(problem, retry_after)
    return Outcome(task, True, f"{problem}{health.what_is_in_force(*task)}")


def _start(task: Task, database: str) -> Fetch:
    stored = Stored(*task)
    copy = stored.copy()
    # A copy without a number of entries was parsed by an earlier release, whose reader took more.
    is_intact = copy is not None and copy.digest == stored.state.digest and stored.state.entries >= 0
    return Fetch(task.source, stored.state if is_intact else State(), database)


def _store_database(fetch: Fetch) -> Failure | None:
    try:
        with closing(fetch):
            if (answer := fetch.answer()).body is not None:
                store.write_database(answer.body, answer.facts)
    except Error as error:
        retry_after = error.retry_after if isinstance(error, Failure) else 0.0
        return Failure(f"the location database was not downloaded: {error}", retry_after)
    return None


def update(tasks: Iterable[Task], accept: bool = False) -> Iterator[list[Outcome]]:
    """Yields the outcomes in batches, so that the caller can reload filters while a slow server is still sending."""
    waiting = sorted(tasks, key=lambda task: task.source.key == "URL")
    # Countries and AS numbers wait for one download that serves them all.
    held = [task for task in waiting if task.source.key in LOCATIONS]
    waiting = [task for task in waiting if task.source.key not in LOCATIONS]
    download = Fetch(Source("Database", "", ""), *store.database()) if held else None
    database, no_database = "", None
    running: dict[Fetch, Task] = {}
    batch: list[Outcome] = []
    batch_started = 0.0
    try:
        while waiting or running or download:
            if download and download.is_finished():
                finished, download = download, None
                no_database, database = _store_database(finished), store.database()[1]
                waiting += held
            while waiting and len(running) < _MAX_WORKERS:
                task = waiting.pop(0)
                running[_start(task, database)] = task
            time.sleep(0.02)
            for fetch in [fetch for fetch in running if fetch.is_finished()]:
                if not batch:
                    batch_started = time.monotonic()
                task = running.pop(fetch)
                batch.append(_finish(task, fetch, accept, no_database if task.source.key in LOCATIONS else None))
            if batch and (not (waiting or running or download) or time.monotonic() - batch_started > _BATCH_SECONDS):
                yield batch
                batch = []
    finally:
        for fetch in [*running, download] if download else running:
            fetch.close()


def fetch_missing(name: str) -> None:
    definition = read_definition(name)
    tasks = [Task(definition, source) for source in definition.fetched_sources]
    if missing := [task for task in tasks if store.newest(*task).copy() is None]:
        with store.locked():
            failures = [outcome for batch in update(missing) for outcome in batch if outcome.failed]
        if failures:
            raise Error(f"{failures[0].task}: {failures[0].message}")
