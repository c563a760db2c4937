from __future__ import annotations

import argparse
from functools import partial

from ..operations import changing
from ..rules.model import ALLOW
from ..state import live
from ..targets import running


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME PREFIX... [--port PORTS] [--for TIME]"
    changing.arguments(parser, timed=True)


def execute(options: argparse.Namespace) -> None:
    edit = partial(live.changed, listing=ALLOW, duration=options.time)
    changing.change(options, running.find(options.name), edit, guarded=False)
