"""Reports as text for people, and as Prometheus metrics."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Callable

from ..control.protect.target_names import CONTAINER, as_typed
from ..enforce.events import skew
from ..errors import printable
from .status import Report

_FEW = 8
_USUAL_WIDTH = 80
_NARROW = 16  # No column is cut to less.
_INDENT = 11


def columns(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]


def _time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = next(
        (s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if seconds >= 2 * s or s == 1
    )
    return f" ({seconds / size:.0f}{unit} left)"


def trial(report: Report) -> str:
    target = shlex.join(as_typed(report["unit"]).split(" "))
    fix = f"if a new connection works, keep them with `alfwrapper protect --confirm {target}`"
    return f"the rules of {report['unit']} are on trial, and will be undone{_time_left(report['seconds_left'])}; {fix}"


def _live_entry(entry: Report) -> str:
    text = f"{entry['action']} {entry.get('prefix') or entry['ports']}{_time_left(entry['seconds_left'])}"
    return ", ".join([text, *(f"tag {tag}" for tag in entry["tags"]), *(["kept"] if entry["keep"] else [])])


def _denied(destination: Report) -> str:
    return f"{destination['address']} port {destination['port']}:{destination['protocol']} by {destination['rule']}"


def _would_drop(row: Report) -> str:
    sources = " ".join([*row["sources"], *(["and others"] if row["more_sources"] else [])])
    packets, unit = f"{row['packets']} packet{'s' * (row['packets'] != 1)}", f" ({row['unit']})" if row["unit"] else ""
    return f"drop {packets} to port {row['port']}:{row['protocol']}{unit} from {sources}"


def _wheres(report: Report) -> list[str]:
    """Ways to say where a filter is, from the whole truth to the shortest."""
    if report["type"] == "xdp":
        return [f"xdp:{report['interface']} ({report['mode']})"]
    if report["type"] == "machine":
        return ["all other ports"]
    if report["type"] == "cgroup" and (report["unit"] or "").startswith(CONTAINER) and not report["addresses"]:
        return ["inside the container"]
    addresses = list(dict.fromkeys(report["addresses"]))
    ports: dict[str, set[int]] = {}
    for address in addresses:
        ports.setdefault(address.partition(":")[0], set()).add(int(address.rpartition(":")[2]))
    by_protocol = " ".join(f"{protocol}:{','.join(map(str, sorted(ports[protocol])))}" for protocol in sorted(ports))
    return [" ".join(addresses) or "-", by_protocol, f"{len(addresses)} addresses"]


def _wrapped(text: str, room: int | None) -> list[str]:
    """A command stays on one line, so that it can be pasted."""
    if room is None or len(text) <= room:
        return [text]
    lines: list[str] = []
    for word in re.findall(r"(?:`[^`]*`|\S)+", text):
        if lines and len(lines[-1]) + 1 + len(word) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _suggestion(line: str, room: int | None) -> list[str]:
    """Each part of a long ConnectAllow= is a whole rule."""
    addresses, _, ports = line.removeprefix("ConnectAllow=").partition(" port ")
    parts = _wrapped(addresses, room and room - len(line) + len(addresses))
    return [f"ConnectAllow={part} port {ports}" for part in parts]


def _shortened(report: Report, whole: bool, title: str, items: list[str]) -> Iterator[tuple[str, str]]:
    yield from ((title, item) for item in items[: None if whole else _FEW])
    if not whole and len(items) > _FEW:
        yield title, f"and {len(items) - _FEW} more: `alfwrapper status {report['name']}`"


def _details(report: Report, whole: bool) -> Iterator[tuple[str, str]]:
    if report["dry_run"]:
        scope = " in the sections with DryRun=" if report["sections"] else ""
        for direction in (each for each in ("incoming", "outgoing") if f"DryRun={each}" in report["rules"]):
            scope = f" by the {direction} rules"
        yield "DRY RUN", f"nothing is dropped{scope}; the counts say what would be"
    if report["cgroup"] and report["type"] == "cgroup":
        yield "cgroup", report["cgroup"]
    if report["unfiltered"]:
        yield "open", f"no incoming rules are for {' '.join(dict.fromkeys(report['unfiltered']))}"
    if report["tunnels"]:
        yield "open", f"no process holds {' '.join(report['tunnels'])}, and this filter does not see a tunnel's packets"
    lists = {
        "port": [f"{each['port']} is published as {each['address']}" for each in report["published"]],
        "rule": report["rules"],
        "live": list(map(_live_entry, report["live"])),
        "grant": [f"{g['prefix']} by {g['by']}{_time_left(g['seconds_left'])}" for g in report["grants"]],
    }
    shortened = partial(_shortened, report, whole)
    for title, items in lists.items():
        yield from shortened(title, items)
    if drops := [f"{reason} {count}" for reason, count in report["dropped"].items() if count]:
        yield "drops", ", ".join(drops)
    if report["outgoing"]:
        yield "outgoing", f"{report['outgoing']['sent']} allowed, {report['outgoing']['refused']} refused"
    yield from shortened("refused", [_denied(each) for each in report["refused_destinations"] if each["rule"]])
    if report["suggested_rules"]:
        yield "refused", "to allow the destinations that no rule lists, add these lines under [X-Alfwrapper]:"
        yield from shortened("", report["suggested_rules"])
    for row in report["would_drop"][: None if whole else _FEW]:
        yield "would", _would_drop(row)
        yield "", f"to allow that: `{row['command']}`"
    if not whole and len(report["would_drop"]) > _FEW:
        yield "would", f"drop on {len(report['would_drop']) - _FEW} more ports: `alfwrapper status {report['name']}`"
    if report["unparsed"]:
        yield "unparsed", f"{report['unparsed']} frames passed unread"
    if report["last_clock_skew_seconds"] is not None:
        yield "clock", f"a client with a good key was {skew(report['last_clock_skew_seconds'])}; check both clocks"
    yield from (("PROBLEM", problem) for problem in report["problems"])


def _rows(reports: list[Report], width: int) -> list[list[str]]:
    """The names and the counts are never cut. The units get their room before the addresses do."""
    rows = [["NAME", "UNIT", "WHERE", "PASSED", "DROPPED"]]
    for report in reports:
        counts = report["passed"], sum(report["dropped"].values())
        rows.append([report["name"], report["unit"] or "-", _wheres(report)[0], *map(str, counts)])
    name, unit, where, passed, dropped = (max(map(len, column)) for column in zip(*rows))
    room = width - name - passed - dropped - 8
    unit = min(unit, max(room - min(where, _NARROW), _NARROW))
    for row, report in zip(rows[1:], reports):
        row[1] = row[1] if len(row[1]) <= unit else f"{row[1][: unit - 3]}..."
        wheres = _wheres(report)
        row[2] = next((each for each in wheres if len(each) <= max(room - unit, _NARROW)), wheres[-1])
    return rows


def table(reports: list[Report], trials: list[Report], whole: bool, width: int | None = None) -> str:
    """`width` is the terminal's. Without one, each detail stays on one line, where grep finds all of it."""
    rows, room = _rows(reports, width or _USUAL_WIDTH), width and width - _INDENT
    header, *lines = columns(rows)
    text = [header if reports else "no filters in this network namespace"]
    for line, row, report in zip(lines, rows[1:], reports):
        text.append(line)
        details = [] if row[1] == (report["unit"] or "-") else [("unit", report["unit"])]
        if row[2] != (where := _wheres(report)[0]):
            details += _shortened(report, whole, "on", _wrapped(where, room or _USUAL_WIDTH - _INDENT))
        for title, detail in (*details, *_details(report, whole)):
            parts = (_suggestion if detail in report["suggested_rules"] else _wrapped)(printable(detail), room)
            text += (f"  {'' if number else title:8} {part}" for number, part in enumerate(parts))
    for each in trials:
        text.append("TRIAL  " + "\n       ".join(_wrapped(printable(trial(each)), room)))
    return "\n".join(text)


def _labels(**labels: str) -> str:
    escaped = {key: printable(value).replace("\\", "\\\\").replace('"', '\\"') for key, value in labels.items()}
    return ",".join(f'{key}="{value}"' for key, value in escaped.items())


def metric(name: str, meaning: str, samples: Iterable[tuple[dict[str, str], int]]) -> list[str]:
    """The lines of one metric. A series may appear only once, so samples with the same labels are added up."""
    sums: dict[str, int] = {}
    for labels, value in samples:
        series = f"alfwrapper_{name}{{{_labels(**labels)}}}" if labels else f"alfwrapper_{name}"
        sums[series] = sums.get(series, 0) + value
    kind = "counter" if name.endswith("_total") else "gauge"
    header = [f"# HELP alfwrapper_{name} {meaning}", f"# TYPE alfwrapper_{name} {kind}"]
    return header + [f"{series} {value}" for series, value in sums.items()]


def _outgoing(count: str) -> Callable[[Report], dict[str, int]]:
    return lambda report: {"": report["outgoing"][count]} if report["outgoing"] else {}


def prometheus(reports: list[Report], trials: list[Report]) -> str:
    metrics: dict[str, tuple[str, Callable[[Report], dict[str, int]]]] = {
        "passed_packets_total": ("Packets judged and passed.", lambda r: {"": r["passed"]}),
        "dropped_packets_total": ("Packets dropped, or in a dry run to be dropped.", lambda r: r["dropped"]),
        "unparsed_packets_total": ("Frames that XDP passed unread.", lambda r: {"": r["unparsed"]}),
        "granted_knocks_total": ("Knocks that made or renewed a grant.", lambda r: {"": r["granted"]}),
        "outgoing_sent_total": ("Connects and sends that outgoing rules allowed.", _outgoing("sent")),
        "outgoing_refused_total": ("Connects and sends refused, or in a dry run to be refused.", _outgoing("refused")),
        "live_entries": ("Live entries in force.", lambda r: {"": len(r["live"])}),
        "grants": ("Knock grants in force.", lambda r: {"": len(r["grants"])}),
        "dry_run": ("1 when the filter only counts.", lambda r: {"": int(r["dry_run"])}),
        "problems": ("Problems that status names.", lambda r: {"": len(r["problems"])}),
    }
    lines = []
    for name, (meaning, by_reason) in metrics.items():
        samples = [
            ({"name": report["name"], "unit": report["unit"] or "", **({"reason": reason} if reason else {})}, value)
            for report in reports
            for reason, value in by_reason(report).items()
        ]
        lines += metric(name, meaning, samples)
    pending = [({"unit": each["unit"]}, 1) for each in trials]
    return "\n".join(lines + metric("trial", "1 while a unit's rules wait to be confirmed.", pending))
