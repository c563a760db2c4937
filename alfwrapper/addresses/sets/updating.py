"""Fetches sources side by side, and stores each good result. The caller holds store.locked()."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from ...errors import Error
from ..lists import AddressList, parse_list
from ..prefixes import Prefix
from . import store
from .definition import Definition, Source, read_definition
from .fetching import Answer, Fetch
from .sources import HOUR, MINUTE
from .store import State, Stored

_MAX_WORKERS = 16
_BATCH_SECONDS = 5  # How long a result waits for others, so that they share one reload.
# All of IPv4, and the part of IPv6 that public addresses come from.
_INTERNET = (Prefix(4, 0, 0), Prefix(6, 0x2000 << 112, 3))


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
    stored = store.newest(*task)
    own = Stored(*task).state
    now, refresh = time.time(), task.source.refresh
    if own.problem and own.attempted >= stored.state.succeeded:
        # Publishers block clients that retry too often. But without a copy, a service cannot start.
        return not 0 <= now - own.attempted < min(refresh, HOUR if stored.exists else 5 * MINUTE)
    return not 0 <= now - stored.state.succeeded < refresh or stored.rows() is None


def _entries(rows: bytes) -> AddressList:
    return parse_list(b"#\n" + rows, "the fetched list", may_be_empty=True)


def _covers_half(entries: AddressList, space: Prefix) -> bool:
    bits = 32 if space.version == 4 else 128
    covered, position, space_end = 0, space.network, space.last + 1
    for code in sorted(entries.codes[space.version]):
        start = code >> 8
        end = min(start + (1 << bits - (code & 0xFF)), space_end)
        if end > max(start, position):
            covered += end - max(start, position)
            position = end
    return 2 * covered >= space_end - space.network


def _newly_covered_version(new: AddressList, old: AddressList) -> int | None:
    """The IP version of which the new list covers half or more, when the old one did not.

    Such a list opens the port to everyone in Allow= or Trust=, and closes it to everyone in Deny=.
    """
    return next(
        (space.version for space in _INTERNET if _covers_half(new, space) and not _covers_half(old, space)), None
    )


def _check(task: Task, new: AddressList, old: AddressList, accept: bool) -> None:
    source = task.source
    if not new and not source.may_be_empty:
        raise Error("it has no addresses; if that is normal, set MayBeEmpty=yes")
    if accept or source.key == "Host":
        return
    fix = f"if that is right, run `alfwrapper update --accept {task.definition.name}`"
    if not source.may_be_empty and 2 * len(new) < len(old):
        raise Error(f"the list shrank from {len(old):,} entries to {len(new):,}; {fix}")
    if version := _newly_covered_version(new, old):
        raise Error(f"the list covers half or more of the IPv{version} internet; {fix}")


def _store_answer(task: Task, answer: Answer, accept: bool) -> str:
    stored, now = Stored(*task), time.time()
    stored.require_known_version()
    if answer.rows is None:
        stored.write_state(stored.state._replace(attempted=now, succeeded=now, problem=""))
        return "unchanged"
    new = _entries(answer.rows)
    _check(task, new, _entries(store.newest(*task).rows() or b""), accept)
    is_changed = answer.rows != stored.rows()
    if is_changed:
        stored.write_rows(answer.rows)
    stored.write_state(answer.facts._replace(attempted=now, succeeded=now, digest=store.digest_of(answer.rows)))
    store.remove_unused(task.definition)
    return f"updated; entries: {len(new):,}" if is_changed else "unchanged"


def _finish(task: Task, fetch: Fetch, accept: bool) -> Outcome:
    try:
        with closing(fetch):
            return Outcome(task, False, _store_answer(task, fetch.answer(), accept))
    except Error as error:
        stored = Stored(*task)
        with suppress(Error):  # On a full disk, the copy is reported as overdue instead.
            stored.write_state(stored.state._replace(attempted=time.time(), problem=str(error)))
        kept = "; the last good copy is kept" if store.newest(*task).exists else ""
        return Outcome(task, True, f"{error}{kept}")


def _start(task: Task) -> Fetch:
    stored = Stored(*task)
    rows = stored.rows()
    is_intact = rows is not None and store.digest_of(rows) == stored.state.digest
    return Fetch(task.source, stored.state if is_intact else State())


def update(tasks: Iterable[Task], accept: bool = False) -> Iterator[list[Outcome]]:
    """Yields the outcomes in batches, so that the caller can reload filters while a slow server is still sending."""
    waiting = sorted(tasks, key=lambda task: task.source.key == "URL")
    running: dict[Fetch, Task] = {}
    batch: list[Outcome] = []
    batch_started = 0.0
    try:
        while waiting or running:
            while waiting and len(running) < _MAX_WORKERS:
                task = waiting.pop(0)
                running[_start(task)] = task
            time.sleep(0.02)
            for fetch in [fetch for fetch in running if fetch.is_finished()]:
                if not batch:
                    batch_started = time.monotonic()
                batch.append(_finish(running.pop(fetch), fetch, accept))
            if batch and (not (waiting or running) or time.monotonic() - batch_started > _BATCH_SECONDS):
                yield batch
                batch = []
    finally:
        for fetch in running:
            fetch.close()


def fetch_missing(name: str) -> None:
    definition = read_definition(name)
    tasks = [Task(definition, source) for source in definition.fetched_sources]
    if missing := [task for task in tasks if store.newest(*task).rows() is None]:
        with store.locked():
            failures = [outcome for batch in update(missing) for outcome in batch if outcome.failed]
        if failures:
            raise Error(f"{failures[0].task}: {failures[0].message}")
