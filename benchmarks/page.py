"""The generated parts of the performance page, and of the file with the figures that the page leaves out."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .results import Section, Table, Target
from .sections import NAMES

PAGE, FIGURES, PLOTS = "docs/performance.md", "benchmarks/figures.md", "docs/plots"
BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
_MISSED = "<!-- missed -->\n"
_PART = re.compile(r"<!-- section:(\w+) -->\n")
_TARGET_HEAD = ["measure", "target", "measured", "result"]

# What the page shows: the tables whose captions start like this, and these plots.
_MAIN_TABLES = {
    "denied": "CPU for a denied IPv4 datagram over a veth, at 100,000 prefixes",
    "connections": "Connect, accept and reset",
    "service": "A service receives",
    "machine": "A closed machine",
    "udp": "An echo server",
}
_MAIN_PLOTS = ("headline",)


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", info, re.MULTILINE)
    kernel = os.uname()
    return (
        f"{model[1] if model else kernel.machine}, {os.cpu_count()} CPUs"
        f"{' in a virtual machine' if ' hypervisor' in info else ''}, Linux {kernel.release}"
    )


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells) + " |"


def _table(head: Sequence[str], rows: list[str]) -> str:
    return "\n".join([_row(head), "|---" * len(head) + "|", *rows])


def _tables(tables: Sequence[Table]) -> list[str]:
    return [f"{table.caption}:\n\n{_table(table.head, list(map(_row, table.rows)))}" for table in tables]


def _target(target: Target, beside: str = "") -> list[str]:
    """The cells of its row. A figure that is in the text `beside` it is not repeated."""
    measured = str(target.measured)
    # A bare number may occur by chance, but not one with the same brackets.
    is_shown = " " in measured and f"| {measured} |" in beside
    goal = f"{target.relation} {target.bound:.4g}"
    return [target.measure, goal, "see its table" if is_shown else measured, target.result]


def summary(sections: dict[str, Section]) -> str:
    """For the terminal: the targets of these sections."""
    rows = [_row([name, *_target(each)]) for name, section in sections.items() for each in section.targets]
    return _table(["section", *_TARGET_HEAD], rows)


def all_tables(section: Section) -> str:
    """For the terminal."""
    return "\n\n".join(_tables(section.tables)) + "\n"


def _body(name: str, section: Section, parts: list[str]) -> str:
    return "\n\n".join([f"### {section.title}", f"Section `{name}`, on {machine()}.", *parts]) if parts else ""


def _replace(path: Path, name: str, body: str, missed: list[str] | None = None) -> None:
    """Replaces one section, and its rows among the missed targets. A file with no markers gets them at its end."""
    text = path.read_text() if path.exists() else ""
    if BEGIN not in text:
        text += f"\n{BEGIN}\n{END}\n"
    before, _, rest = text.partition(BEGIN)
    inside, closed, after = rest.partition(END)
    if not closed:
        raise SystemExit(f"{path}: {BEGIN} is never closed; add {END}")
    sections, _, earlier = inside.partition(_MISSED)
    pieces = _PART.split(sections)[1:]
    bodies = {**dict(zip(pieces[::2], pieces[1::2])), name: body}
    parts = [f"<!-- section:{each} -->\n{bodies[each].strip()}" for each in NAMES if bodies.get(each)]
    if missed is not None:
        rows = {each: [row for row in earlier.splitlines() if row.startswith(f"| {each} |")] for each in NAMES}
        rows[name] = missed
        table = _table(["section", *_TARGET_HEAD], [row for each in NAMES for row in rows[each]])
        parts.append(f"{_MISSED}### Targets that are not met\n\n{table}")
    path.parent.mkdir(exist_ok=True)
    path.write_text(before + "\n\n".join([BEGIN, *parts, END]) + after)


def update(root: Path, name: str, section: Section) -> None:
    """The page gets a section's main results and the targets that it does not meet. The other file gets the rest."""
    start = _MAIN_TABLES.get(name)
    main = _tables([table for table in section.tables if start and table.caption.startswith(start)])
    rest = [table for table in _tables(section.tables) if table not in main]
    for plot in section.plots:
        parts, folder = (main, "plots") if plot.name in _MAIN_PLOTS else (rest, f"../{PLOTS}")
        parts.append(f"![{plot.up}, against {plot.across}]({folder}/{plot.name}.svg)")
    missed = [_row([name, *_target(each, "".join(main))]) for each in section.targets if each.result != "met"]
    if met := [_row(_target(each, "".join(rest))[:-1]) for each in section.targets if each.result == "met"]:
        rest.append(f"Targets that are met:\n\n{_table(_TARGET_HEAD[:-1], met)}")
    _replace(root / PAGE, name, _body(name, section, main), missed)
    _replace(root / FIGURES, name, _body(name, section, rest))
