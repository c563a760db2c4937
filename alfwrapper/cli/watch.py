from __future__ import annotations

import argparse
import json
import resource
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

from ..addresses import values
from ..bpf.kernel_filter import now
from ..enforce import events
from ..enforce.events import Record
from ..errors import printable, say
from ..report import status_formats, watching
from . import arguments as shared

_TOP, _FEW_PORTS, _MAX_SOURCES = 10, 3, 100_000
_SUMMARY_INTERVAL = 2 * values.SECOND


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [NAME] [--top | --json] [--for TIME]"
    parser.add_argument("name", nargs="?", metavar="NAME", help="a filter's name or unit (default: all filters)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--top", action="store_true", help="show the busiest addresses, every two seconds")
    form.add_argument("--json", action="store_true", help="print each event as a line of JSON")
    parser.add_argument(
        "--for", dest="time", type=shared.typed(values.duration), metavar="TIME", help="stop after this time"
    )


def _line(record: Record, names_filter: bool) -> str:
    stamp = f"{time.strftime('%H:%M:%S', time.localtime(record['time']))}.{int(record['time'] % 1 * 1000):03}"
    name = f"{record['name']:10}  " if names_filter else ""
    address, interface = record["source"] or record["destination"], record["interface"] or "-"
    return printable(f"{stamp}  {name}{address:15}  {interface:6}  {events.in_words(record)}")


class _Lines:
    def __init__(self, names_filters: bool) -> None:
        self.names_filters, self.left_out = names_filters, 0

    def add(self, records: list[Record]) -> None:
        self.left_out += sum(record["count"] for record in records if record["action"] == "left_out")
        self.show([record for record in records if record["action"] != "left_out"])

    def show(self, records: list[Record]) -> None:
        if records:
            print("\n".join(_line(record, self.names_filters) for record in records), flush=True)

    def summarise(self) -> None:
        if self.left_out:
            print(f"{self.left_out} left out", flush=True)
            self.left_out = 0


class _Json(_Lines):
    def add(self, records: list[Record]) -> None:
        if records:
            print("\n".join(map(json.dumps, records)), flush=True)


class _Top(_Lines):
    def __init__(self, names_filters: bool) -> None:
        super().__init__(names_filters)
        self._busiest: Counter[tuple[str, str, str]] = Counter()
        self._ports: dict[tuple[str, str, str], list[str]] = {}

    def show(self, records: list[Record]) -> None:
        for record in records:
            reason = record["reason"] if record["source"] else f"refused outgoing to port {events.port_of(record)}"
            if record["dry_run"]:
                reason += " (dry run)"
            row = record["source"] or f"to {record['destination']}", reason, record["name"]
            self._busiest[row] += 1
            ports, port = self._ports.setdefault(row, []), record["source"] and events.port_of(record)
            if port and port not in ports and len(ports) <= _FEW_PORTS:
                ports.append(port if len(ports) < _FEW_PORTS else "...")

    def summarise(self) -> None:
        rows: list[tuple[object, ...]] = [("SOURCE", "PACKETS", "REASON", "PORTS", "FILTER")]
        for row, count in self._busiest.most_common(_TOP):
            address, reason, name = row
            rows.append((address, count, reason, " ".join(self._ports[row]), name))
        if sys.stdout.isatty():
            print("\033[H\033[J", end="")
        table = status_formats.columns([row if self.names_filters else row[:-1] for row in rows])
        print(*table, f"{self.left_out} left out\n", sep="\n", flush=True)
        if len(self._busiest) > _MAX_SOURCES:
            self._busiest = Counter(dict(self._busiest.most_common(_MAX_SOURCES // 2)))
            self._ports = {row: self._ports[row] for row in self._busiest}


def execute(options: argparse.Namespace) -> None:
    output = (_Top if options.top else _Json if options.json else _Lines)(options.name is None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each filter takes a dozen or two.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with suppress(KeyboardInterrupt):
        next(batches := watching.follow(options.name))
        say(f"watching {options.name or 'all filters'}")
        summary_at, end = now() + values.SECOND, now() + (options.time or 2**63)
        for records in batches:
            output.add(records)
            if now() >= end:
                break
            if now() >= summary_at:
                summary_at = now() + _SUMMARY_INTERVAL
                output.summarise()
        else:
            say(f"{options.name} has closed")
    output.summarise()
