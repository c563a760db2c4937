"""Follows the events of one filter, or of all, through reloads and restarts."""

from __future__ import annotations

import select
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ..addresses.values import SECOND
from ..bpf import layouts
from ..bpf.kernel_filter import now
from ..enforce import running
from ..enforce.events import Describer, Feed, Record
from ..enforce.targets.base import RunningFilter
from ..errors import Error, warn

_WAIT_MS = 200
_REST_PER_SEARCH = 20  # Looking for filters takes at most this fraction of the time.


class _Watched:
    def __init__(self, found: RunningFilter) -> None:
        self._found, self._describe = found, Describer(found.loaded, found.name)
        self.feed = Feed(found.loaded)

    def _follow_reload(self) -> None:
        loaded = self._found.loaded
        if loaded["rules"].get(layouts.FIRST) != loaded["table"].id.to_bytes(4, "little"):
            with suppress(Error):
                found = self._found.again()
                self._found, self._describe = found, Describer(found.loaded, found.name)

    def take(self) -> list[Record]:
        events, left_out = self.feed.take()
        self._follow_reload()
        return [*map(self._describe, events), *([self._describe.left_out(left_out)] if left_out else [])]


def _find_again(name: str | None) -> Iterable[RunningFilter]:
    if name is None:
        return running.every()
    with suppress(Error):
        return running.find_all(name)
    return []


def _update(before: Mapping[int, _Watched | None], found: Iterable[RunningFilter]) -> dict[int, _Watched | None]:
    """By the filters' ids. One that cannot be read does not keep the others from being watched."""
    after: dict[int, _Watched | None] = {}
    for each in found:
        try:
            after[each.loaded.id] = before[each.loaded.id] if each.loaded.id in before else _Watched(each)
        except Error as error:
            warn(str(error))
            after[each.loaded.id] = None
    return after


def follow(name: str | None) -> Iterator[list[Record]]:
    """A list of records a few times a second. The first is empty, and says that it watches.

    With a name, it ends when that filter closes. Without, it also takes in the filters that start later.
    """
    filters = (
        _update({}, running.every()) if name is None else {f.loaded.id: _Watched(f) for f in running.find_all(name)}
    )
    yield []
    look_at = now() + SECOND
    while filters or name is None:
        watched, poll = list(filter(None, filters.values())), select.poll()  # select() fails on high descriptors.
        for each in watched:
            poll.register(each.feed.ring, select.POLLIN)
        poll.poll(_WAIT_MS)
        if (started := now()) >= look_at:
            filters = _update(filters, _find_again(name))
            look_at = now() + max(SECOND, (now() - started) * _REST_PER_SEARCH)
        yield sorted((record for each in watched for record in each.take()), key=lambda record: record["time"])
