from __future__ import annotations

import argparse

from .. import arguments as shared
from ..operations import entry_options
from ..rules.model import DENY


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entry_options.USAGE} [--for TIME] [--keep] [--kill] [--force]"
    entry_options.add_with_lifetime(parser)
    parser.add_argument("--kill", action="store_true", help="also end their TCP connections")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    entry_options.execute(options, DENY)
