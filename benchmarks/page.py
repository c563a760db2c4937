"""The part of the performance page that lies between the two markers."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .results import Section
from .sections import NAMES

BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
_PART = re.compile(r"<!-- section:(\w+) -->\n")
_LEGEND = (
    "A figure is the median of its rounds. Square brackets hold its 95% confidence interval, and round brackets the "
    "quartiles. ≈ 0 and ≈ 1 mark a difference or a ratio that cannot be told from no effect."
)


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


def target_rows(name: str, section: Section) -> list[str]:
    return [
        _row([name, each.measure, f"{each.relation} {each.bound:.4g}", each.measured, each.result])
        for each in section.targets
    ]


def targets(rows: list[str]) -> str:
    return _table(["section", "measure", "target", "measured", "result"], rows)


def body(section: Section) -> str:
    parts = [f"### {section.title}", f"Measured on {machine()}."]
    for table in section.tables:
        parts += [f"{table.caption}:", _table(table.head, list(map(_row, table.rows)))]
    parts += [f"![{plot.up}, against {plot.across}](plots/{plot.name}.svg)" for plot in section.plots]
    return "\n\n".join(parts) + "\n"


def update(path: Path, name: str, section: Section) -> None:
    """Replaces one section and its targets. A page with no markers gets them at its end."""
    text = path.read_text() if path.exists() else "# Performance\n"
    if BEGIN not in text:
        text += f"\n{BEGIN}\n{END}\n"
    before, _, rest = text.partition(BEGIN)
    inside, closed, after = rest.partition(END)
    if not closed:
        raise SystemExit(f"{path}: {BEGIN} is never closed; add {END}")
    summary, *pieces = _PART.split(inside)
    bodies = {**dict(zip(pieces[::2], pieces[1::2])), name: body(section)}
    rows = {each: [row for row in summary.splitlines() if row.startswith(f"| {each} |")] for each in NAMES}
    rows[name] = target_rows(name, section)
    parts = [
        "### Targets",
        _LEGEND,
        targets([row for each in NAMES for row in rows[each]]),
        *(f"<!-- section:{each} -->\n{bodies[each].strip()}" for each in NAMES if each in bodies),
    ]
    path.write_text(before + "\n\n".join([BEGIN, *parts, END]) + after)
