"""Drops, refusals and grants as they happen."""

from __future__ import annotations

import select
from collections.abc import Generator
from typing import NamedTuple

from ..addresses.prefixes import Prefix
from ..addresses.values import SECOND
from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..kernel.ring import Ring

_LEASE = 5 * SECOND
_WAIT_MS = 200


class Event(NamedTuple):
    """For the reason "refused", `source` is the destination and `grantor` is its slot."""

    source: Prefix
    ifindex: int
    grantor: int
    clock_ahead_ms: int
    reason: str
    time: int
    filter_id: int


def _event(record: bytes, filter_id: int) -> Event:
    raw = layouts.Event.from_buffer_copy(record)
    source, reason = layouts.address_of(raw.source), layouts.REASONS[raw.reason]
    return Event(source, raw.ifindex, raw.grantor, raw.clock_ahead_ms, reason, raw.time, filter_id)


def _lease(loaded: KernelFilter, until: int) -> int:
    """Ask for events until then. Returns how many have been left out so far."""
    with loaded["watch"].memory() as memory:
        watch = layouts.Watch.from_buffer(memory)
        watch.until, left_out = until, int(watch.left_out)
        del watch  # The memory cannot be unmapped while this points into it.
    return left_out


def batches(*filters: KernelFilter) -> Generator[tuple[list[Event], int], None, None]:
    """A few times a second: the new events, and how many more were left out. The first batch is empty."""
    rings = {loaded.id: Ring(loaded["events"]) for loaded in filters}
    poll = select.poll()  # select() fails on descriptors above 1023.
    for ring in rings.values():
        poll.register(ring, select.POLLIN)
        for _ in ring.read():  # Left by an earlier watcher.
            pass
    try:
        counted = sum(_lease(loaded, now() + _LEASE) for loaded in filters)
        yield [], 0
        while True:
            poll.poll(_WAIT_MS)
            events = [_event(record, number) for number, ring in rings.items() for record in ring.read()]
            total = sum(_lease(loaded, now() + _LEASE) for loaded in filters)
            yield sorted(events, key=lambda event: event.time), total - counted
            counted = total
    finally:
        for loaded in filters:
            _lease(loaded, 0)
