from __future__ import annotations

import argparse

from ..policy.model import ALLOW
from ..state import running
from . import changing


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME PREFIX... [--port PORTS] [--for TIME]"
    changing.arguments(parser, timed=True)


def execute(options: argparse.Namespace) -> None:
    changing.change(options, running.find(options.name), ALLOW)
