from __future__ import annotations

import argparse

from ..report import doctor
from ..report.status_formats import columns


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s"


def execute(options: argparse.Namespace) -> None:
    print("\n".join(columns(doctor.results())))
