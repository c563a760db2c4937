from __future__ import annotations

import argparse

from .. import arguments as shared
from .. import entry_arguments
from ..rules.model import DENY


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entry_arguments.USAGE} [--for TIME] [--keep] [--kill] [--force]"
    entry_arguments.add_with_lifetime(parser)
    parser.add_argument("--kill", action="store_true", help="also end their TCP connections")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    entry_arguments.execute(options, DENY)
