from __future__ import annotations

import argparse

from ..state.formats import columns
from ..system import probes


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s"


def execute(options: argparse.Namespace) -> None:
    print("\n".join(columns([(state, what, mend) for what, state, mend in probes.results()])))
