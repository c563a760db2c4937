"""A filter's events as the plain data of `watch --json`. Fields may be added, never changed."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from ..addresses.ports import UDP
from ..addresses.prefixes import Prefix
from ..addresses.values import SECOND
from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..enforce import running
from ..enforce.judge import Judge
from ..enforce.metadata import Section
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..files import locks
from ..kernel.bpf import Ring
from ..rules.model import DENY

Record = dict[str, Any]

_FIELDS = (
    "version", "time", "name", "action", "count", "direction", "reason", "dry_run",
    "source", "interface", "destination", "port", "protocol", "by", "clock_skew_seconds",
)  # fmt: skip
_LOOK_AGAIN = SECOND
_SKEW_REASONS = ("clock_skew", "before_start")
_TOKEN_REASONS = ("unknown_key", "forged", "wrong_port", "replayed", *_SKEW_REASONS)  # A dry run drops tokens too.
_RULES_OF_REASON = {"interface": ["Interface"], "mac": ["MAC"], "rate": ["Rate", "FlowRate"]}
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


def follow_events(*filters: KernelFilter) -> Generator[tuple[list[Event], int], None, None]:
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


def _record(**fields: object) -> Record:
    return {**dict.fromkeys(_FIELDS), "version": 1, "count": 1, **fields}


def _interface_name(ifindex: int) -> str:
    with suppress(OSError):
        return socket.if_indextoname(ifindex)
    return f"#{ifindex}"


class _Describer:
    def __init__(self, target: RunningFilter) -> None:
        self._name, self._judge = target.name, Judge(target.loaded)
        known = self._known = self._judge.metadata
        slots: list[int | None] = [entry.slot for entry in target.listeners]
        if target.target.covers_future_ports or not slots:
            slots = [section.ports.spans[0][0] if section.ports else None for section in known.sections]
        self._slots = list({known.section_number(slot): slot for slot in slots}.values())

    def _could_drop(self, section: Section, slot: int | None, event: Event) -> bool:
        if event.reason == "denied":
            return self._judge.listed(event.source, slot).listing == DENY
        if event.reason == "unlisted":
            return section.facts.closed and not self._judge.listed(event.source, slot).listing
        if event.reason == "knock":
            return section.facts.knocks
        keys = _RULES_OF_REASON.get(event.reason)
        return not keys or any(key in section.facts.quoted for key in keys)

    def _is_dry_run(self, event: Event) -> bool | None:
        """An event does not have the port. So this is None when both kinds of section could have caused it."""
        if event.reason in _TOKEN_REASONS:
            return False
        sections = [(self._known.section(slot), slot) for slot in self._slots]
        answers = {section.facts.dry_run for section, _ in sections}
        if len(answers) > 1:
            answers = {section.facts.dry_run for section, slot in sections if self._could_drop(section, slot, event)}
        return answers.pop() if len(answers) == 1 else None

    def __call__(self, event: Event) -> Record:
        record = _record(
            time=round(time.time() - (now() - event.time) / SECOND, 6), name=self._name, reason=event.reason
        )
        if event.reason == "refused":
            record.update(action="refuse", direction="outgoing", dry_run=self._known.outgoing_dry_run)
            protocol = "udp" if event.grantor >= UDP else "tcp"
            record.update(destination=str(event.source), port=event.grantor % UDP, protocol=protocol)
            return record
        record.update(direction="incoming", source=str(event.source), interface=_interface_name(event.ifindex))
        if event.reason == "granted":
            record.update(action="grant", dry_run=False)
        else:
            record.update(action="drop", dry_run=self._is_dry_run(event))
        if event.grantor:
            record["by"] = self._known.grantor(event.grantor) or "a new key"
        if event.reason in _SKEW_REASONS:
            record["clock_skew_seconds"] = event.clock_ahead_ms / 1000
        return record


def _find_again(name: str) -> Sequence[RunningFilter]:
    with suppress(Error):
        return running.find_all(name)
    return []


def follow(name: str) -> Generator[list[Record], None, None]:
    """A list of records a few times a second, until the filter closes. The first is empty, and says that it watches.

    It goes by the name, because a reload can give a cgroup a new filter.
    """
    filters: Sequence[RunningFilter] = running.find_all(name)
    while filters:
        describers = {each.loaded.id: _Describer(each) for each in filters}
        with ExitStack() as stack:
            for each in filters:
                busy = f"{each.name} is being watched already; end that `watch` first"
                stack.enter_context(locks.held(f"watch-{each.loaded.id}", busy=busy))
            batches = stack.enter_context(closing(follow_events(*(each.loaded for each in filters))))
            look_at, is_current = now() + _LOOK_AGAIN, True
            for batch, left_out in batches:
                records = [describers[event.filter_id](event) for event in batch]
                if left_out:
                    records.append(_record(time=round(time.time(), 6), name=name, action="left_out", count=left_out))
                yield records
                if not is_current:  # That was the last batch of the earlier filters.
                    break
                if now() >= look_at:
                    look_at, filters = now() + _LOOK_AGAIN, _find_again(name)
                    if is_current := {each.loaded.id for each in filters} == describers.keys():
                        describers = {each.loaded.id: _Describer(each) for each in filters}
