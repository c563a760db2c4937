from __future__ import annotations

import argparse

from .. import arguments as shared
from .. import entry_arguments
from ..rules.model import NOT_LISTED


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entry_arguments.USAGE} [--timed-deny] [--force]"
    entry_arguments.add(parser, "release only this tag; the entry stays while anyone else asks for it")
    parser.add_argument("--timed-deny", action="store_true", help="lift only a deny that has a time, such as a ban")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    entry_arguments.execute(options, NOT_LISTED)
