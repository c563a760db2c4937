"""What a filter drops, grants and refuses, for `watch` and for Log=.

A record is the plain data of `watch --json`. Fields may be added, never changed.
"""

from __future__ import annotations

import ctypes
import mmap
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from ..addresses.ports import SLOTS, UDP
from ..addresses.prefixes import Prefix
from ..addresses.values import SECOND
from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..containers.model import PREFIX
from ..kernel.shared_ring import SharedRing
from ..rules.model import DENY
from .judge import Judge

Record = dict[str, Any]
_Value = TypeVar("_Value")

_FIELDS = (
    "version", "time", "name", "action", "count", "direction", "reason", "dry_run",
    "source", "interface", "destination", "port", "protocol", "by", "clock_skew_seconds", "unit", "rule",
)  # fmt: skip
_SKEW_REASONS = ("clock_skew", "before_start")
_TOKEN_REASONS = ("unknown_key", "forged", "wrong_port", "replayed", *_SKEW_REASONS)  # A dry run drops tokens too.
_RULES_OF_REASON = {"interface": ["Interface"], "mac": ["MAC"], "rate": ["Rate", "FlowRate"], "filter": ["Filter"]}
_LEASE = 5 * SECOND


class Event(NamedTuple):
    address: Prefix  # The source, or the destination of what was refused.
    slot: int | None  # A filter of 0.2.0 does not tell it for incoming packets, and not every packet has one.
    reason: str
    ifindex: int
    grantor: int
    clock_ahead_ms: int
    time: int

    @classmethod
    def read(cls, record: bytes) -> Event:
        raw = layouts.Event.from_buffer_copy(record)
        slot, number = divmod(raw.reason, 1 << 32)
        address, reason = layouts.address_of(raw.source), layouts.REASONS[number]
        if reason == "refused":
            return cls(address, raw.grantor % SLOTS, reason, 0, 0, 0, raw.time)
        return cls(address, slot % SLOTS or None, reason, raw.ifindex, raw.grantor, raw.clock_ahead_ms, raw.time)


def watch_state(loaded: KernelFilter) -> Any:
    """The filter's layouts.Watch, in place. The mapping is a whole page, so it also has the fields that 0.2.0 lacks."""
    return layouts.Watch.from_buffer(mmap.mmap(loaded["watch"].fd, mmap.PAGESIZE))


class Feed:
    """A filter sends events while anyone calls take() every few seconds. Each Feed gets all of them."""

    def __init__(self, loaded: KernelFilter) -> None:
        self.ring = SharedRing(loaded["events"], ctypes.sizeof(layouts.Event))
        self._watch = watch_state(loaded)
        self._left_out = self._watch.left_out
        self._watch.until = now() + _LEASE

    def take(self) -> tuple[list[Event], int]:
        """The new events, and how many more were left out."""
        self._watch.until = now() + _LEASE
        records, lost = self.ring.take()
        before, self._left_out = self._left_out, self._watch.left_out
        return list(map(Event.read, records)), lost + self._left_out - before


def _interface_name(ifindex: int) -> str | None:
    """The machine's filter gives 0 for an interface of another namespace."""
    with suppress(OSError):
        return socket.if_indextoname(ifindex)
    return f"#{ifindex}" if ifindex else None


def _agreed(values: Iterable[_Value]) -> _Value | None:
    first, *others = set(values)
    return None if others else first


class Describer:
    """Makes records of the events of one filter, for as long as it has the same table."""

    def __init__(self, loaded: KernelFilter, name: str) -> None:
        self._name, self._judge = name, Judge(loaded)
        self._known, self._booted = self._judge.metadata, 0.0
        # Here, the numbers of a container's interfaces are those of others.
        self._is_in_container = self._known.unit.startswith(PREFIX) and not loaded.label.cookies
        self._each_section = [each.ports.spans[0][0] if each.ports else None for each in self._known.sections]

    def _record(self, when: int, **fields: object) -> Record:
        # Two clocks cannot be read at one moment. Taking their difference anew for each event would reorder events.
        if abs((booted := time.time() - now() / SECOND) - self._booted) > 1:
            self._booted = booted
        seconds = round(self._booted + when / SECOND, 6)
        common = {"version": 1, "time": seconds, "name": self._name, "unit": self._known.unit or None, "count": 1}
        return {**dict.fromkeys(_FIELDS), **common, **fields}

    def left_out(self, count: int) -> Record:
        return self._record(now(), action="left_out", count=count)

    def _rule(self, event: Event, slot: int | None) -> str | None:
        """None if no rule causes such a drop, or if the rule has gone since."""
        if event.reason == "denied":
            found = self._judge.listed(event.address, slot)
            return found.rule if found.listing == DENY else None
        if event.reason == "port":
            return self._judge(event.address, slot).denial or None
        quoted = self._known.section(slot).facts.quoted
        return " or ".join(quoted[key] for key in _RULES_OF_REASON.get(event.reason, ()) if key in quoted) or None

    def __call__(self, event: Event) -> Record:
        record = self._record(event.time, reason=event.reason)
        if event.slot is not None:
            record.update(port=event.slot % UDP, protocol="udp" if event.slot >= UDP else "tcp")
        if event.reason == "refused":
            record.update(action="refuse", direction="outgoing", destination=str(event.address))
            rule = self._judge.outgoing(event.address, event.slot or 0).denial or None
            return {**record, "dry_run": self._known.outgoing_dry_run, "rule": rule}
        interface = None if self._is_in_container else _interface_name(event.ifindex)
        record.update(direction="incoming", source=str(event.address), interface=interface)
        record.update(action="grant" if event.reason == "granted" else "drop", dry_run=False)
        if event.reason not in ("granted", *_TOKEN_REASONS):
            slots = self._each_section if event.slot is None else [event.slot]
            record["dry_run"] = _agreed(self._known.section(slot).facts.dry_run for slot in slots)
            record["rule"] = _agreed(self._rule(event, slot) for slot in slots)
        if event.grantor:
            record["by"] = self._known.grantor(event.grantor) or "a new key"
        if event.reason in _SKEW_REASONS:
            record["clock_skew_seconds"] = event.clock_ahead_ms / 1000
        return record


def port_of(record: Record) -> str:
    return "" if record["port"] is None else f"{record['port']}:{record['protocol']}"


def skew(seconds: float) -> str:
    return f"{abs(seconds):.0f}s {'ahead' if seconds > 0 else 'behind'}"


def in_words(record: Record) -> str:
    """What happened, without the address."""
    words = ["would", record["action"]] if record["dry_run"] else [record["action"]]
    if record["action"] != "grant":
        words.append("outgoing" if record["action"] == "refuse" else record["reason"])
    if record["by"]:
        words.append(f"({record['by']})")
    if record["clock_skew_seconds"] is not None:
        words.append(f"its clock is {skew(record['clock_skew_seconds'])}")
    if port_of(record):
        words.append(f"to port {port_of(record)}")
    if record["rule"]:
        words.append(f"by {record['rule']}")
    if record["dry_run"] is None:
        words.append("(unless its port is in a dry run)")
    return " ".join(words)
