from __future__ import annotations

import argparse
import json
import shutil
from collections.abc import Iterable

from ..enforce import running
from ..enforce.targets.base import RunningFilter
from ..errors import warn
from ..report import status, status_formats
from ..report.problems import Checker


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [NAME] [--json | --prometheus]"
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this filter only, and all of it")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON")
    forms.add_argument("--prometheus", action="store_true", help="print Prometheus metrics")


def execute(options: argparse.Namespace) -> None:
    filters: Iterable[RunningFilter] = running.every() if options.name is None else running.find_all(options.name)
    checker = Checker()
    reports = [status.of(each, checker) for each in filters]
    shown = {report["unit"] for report in reports}
    trials = [trial for trial in status.trials(warn) if options.name is None or shown.intersection(trial["units"])]
    if options.json:
        print(json.dumps({"version": 1, "filters": reports, "trials": trials}, indent=2))
    elif options.prometheus:
        print(status_formats.prometheus(reports, trials))
    else:
        width = shutil.get_terminal_size((0, 0)).columns or None
        print(status_formats.table(reports, trials, bool(options.name), width))
