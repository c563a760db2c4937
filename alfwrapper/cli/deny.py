from __future__ import annotations

import argparse

from ..rules.model import DENY
from . import arguments as shared
from . import entries


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entries.USAGE} [--for TIME] [--keep] [--kill] [--force]"
    entries.add_with_lifetime(parser)
    parser.add_argument("--kill", action="store_true", help="also end their TCP connections")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    entries.execute(options, DENY)
