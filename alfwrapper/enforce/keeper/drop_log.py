"""Which drops go to the journal, and how they read there."""

from __future__ import annotations

import time
from collections import Counter

from ...systemd import journal
from ..events import Describer, Event, Record, in_words

_PERIOD = 60  # Seconds.
# Lines in a period. Neither a scanner nor a crowd on one port can use them all up.
_IN_ALL, _FOR_AN_ADDRESS, _FOR_A_PORT = 60, 5, 20
_FIELDS = (
    "name", "unit", "action", "reason", "dry_run", "source", "interface", "destination", "port", "protocol", "rule",
    "count",
)  # fmt: skip


def _message(record: Record) -> str:
    if record["action"] == "left_out":
        return f"{record['count']} more drops were not logged, because there were too many"
    where = f"from {record['source']}" if record["source"] else f"to {record['destination']}"
    where += f" on {record['interface']}" if record["interface"] else ""
    is_default = record["reason"] in ("unlisted", "refused") and not record["rule"]
    return f"{where}: {in_words(record)}{' because no rule allows it' if is_default else ''}"


class DropLog:
    def __init__(self, describe: Describer) -> None:
        self._describe = describe
        self._written: set[tuple[object, ...]] = set()
        self._lines: Counter[object] = Counter()
        self._ends_at, self.left_out = time.monotonic() + _PERIOD, 0

    def _write(self, record: Record) -> None:
        fields = {f"ALFWRAPPER_{key.upper()}": record[key] for key in _FIELDS if record[key] is not None}
        fields = {key: int(value) if isinstance(value, bool) else value for key, value in fields.items()}
        try:
            journal.write(f"{record['unit'] or record['name']}: {_message(record)}", fields)
        except OSError:
            self.left_out += record["count"]

    def add(self, event: Event) -> None:
        """A client's further tries in the same period say nothing new."""
        if (drop := (event.address, event.slot, event.reason)) in self._written:
            return
        network = event.address.widened(min(event.address.length, 64))
        limits = {"all": _IN_ALL, network: _FOR_AN_ADDRESS, event.slot: _FOR_A_PORT}
        if any(self._lines[key] >= limit for key, limit in limits.items()):
            self.left_out += 1
            return
        self._written.add(drop)
        self._lines.update(limits.keys())
        self._write(self._describe(event))

    def end_period(self) -> None:
        self._written.clear()
        self._lines.clear()
        count, self.left_out, self._ends_at = self.left_out, 0, time.monotonic() + _PERIOD
        if count:
            self._write(self._describe.left_out(count))

    def keep_time(self) -> None:
        if time.monotonic() >= self._ends_at:
            self.end_period()
