from __future__ import annotations

import argparse
import json
import signal
import sys
import time
from collections import Counter
from contextlib import closing, suppress

from ..addresses import values
from ..bpf.kernel_filter import now
from ..errors import printable, say
from ..report import status_formats, watching
from ..report.watching import Record
from . import arguments as shared

_TOP, _MAX_SOURCES = 10, 100_000
_SUMMARY_INTERVAL = 2 * values.SECOND


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--top | --json] [--for TIME]"
    shared.add_filter_name(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--top", action="store_true", help="show the busiest addresses, every two seconds")
    form.add_argument("--json", action="store_true", help="print each event as a line of JSON")
    parser.add_argument(
        "--for", dest="time", type=shared.typed(values.duration), metavar="TIME", help="stop after this time"
    )


def _port(record: Record) -> str:
    return f"port {record['port']}:{record['protocol']}"


def _line(record: Record) -> str:
    words = ["would", record["action"]] if record["dry_run"] else [record["action"]]
    if record["action"] == "refuse":
        words.append(f"outgoing to {_port(record)}")
    elif record["action"] == "drop":
        words.append(record["reason"])
    if record["by"]:
        words.append(f"({record['by']})")
    if record["clock_skew_seconds"] is not None:
        words.append(f"its clock is {status_formats.skew(record['clock_skew_seconds'])}")
    if record["dry_run"] is None:
        words.append("(unless its port is in a dry run)")
    stamp = f"{time.strftime('%H:%M:%S', time.localtime(record['time']))}.{int(record['time'] % 1 * 1000):03}"
    address, interface = record["source"] or record["destination"], record["interface"] or "-"
    return printable(f"{stamp}  {address:15}  {interface:6}  {' '.join(words)}")


class _Lines:
    left_out = 0

    def add(self, records: list[Record]) -> None:
        self.left_out += sum(record["count"] for record in records if record["action"] == "left_out")
        self.show([record for record in records if record["action"] != "left_out"])

    def show(self, records: list[Record]) -> None:
        if records:
            print("\n".join(map(_line, records)), flush=True)

    def summarise(self) -> None:
        if self.left_out:
            print(f"{self.left_out} left out", flush=True)
            self.left_out = 0


class _Json(_Lines):
    def add(self, records: list[Record]) -> None:
        if records:
            print("\n".join(map(json.dumps, records)), flush=True)


class _Top(_Lines):
    def __init__(self) -> None:
        self._busiest: Counter[tuple[str, str]] = Counter()

    def show(self, records: list[Record]) -> None:
        for record in records:
            reason = record["reason"] if record["source"] else f"refused outgoing to {_port(record)}"
            if record["dry_run"]:
                reason += " (dry run)"
            self._busiest[record["source"] or f"to {record['destination']}", reason] += 1

    def summarise(self) -> None:
        rows = [(address, count, reason) for (address, reason), count in self._busiest.most_common(_TOP)]
        if sys.stdout.isatty():
            print("\033[H\033[J", end="")
        table = status_formats.columns([("SOURCE", "PACKETS", "REASON"), *rows])
        print(*table, f"{self.left_out} left out\n", sep="\n", flush=True)
        if len(self._busiest) > _MAX_SOURCES:
            self._busiest = Counter(dict(self._busiest.most_common(_MAX_SOURCES // 2)))


def execute(options: argparse.Namespace) -> None:
    output = _Top() if options.top else _Json() if options.json else _Lines()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(watching.follow(options.name)) as batches, suppress(KeyboardInterrupt):
        next(batches)
        say(f"watching {options.name}")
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
