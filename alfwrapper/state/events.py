"""Drops and grants as they happen."""

from __future__ import annotations

import select
from collections.abc import Iterator
from typing import NamedTuple

from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..kernel.ring import Ring
from ..parsing.prefixes import Prefix
from ..parsing.values import SECOND

_LEASE = 5 * SECOND
_NAP = 0.2


class Event(NamedTuple):
    source: Prefix
    ifindex: int
    grantor: int
    clock_ahead_ms: int
    reason: str
    time: int


def _event(record: bytes) -> Event:
    raw = layouts.Event.from_buffer_copy(record)
    source, reason = layouts.address_of(raw.source), layouts.REASONS[raw.reason]
    return Event(source, raw.ifindex, raw.grantor, raw.clock_ahead_ms, reason, raw.time)


def _lease(loaded: KernelFilter, until: int) -> int:
    """Ask for events until then. Gives the count of those left out so far."""
    with loaded["watch"].memory() as memory:
        watch = layouts.Watch.from_buffer(memory)
        watch.until, left_out = until, int(watch.left_out)
        del watch  # The memory cannot be unmapped while this points into it.
    return left_out


def batches(loaded: KernelFilter) -> Iterator[tuple[list[Event], int]]:
    """A few times a second: the new events, and how many more there were."""
    ring = Ring(loaded["events"])
    for _ in ring.read():  # Left by an earlier watcher.
        pass
    counted = _lease(loaded, now() + _LEASE)
    try:
        yield [], 0
        while True:
            select.select([ring], [], [], _NAP)
            events = list(map(_event, ring.read()))
            total = _lease(loaded, now() + _LEASE)
            yield events, total - counted
            counted = total
    finally:
        _lease(loaded, 0)
