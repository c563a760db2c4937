from __future__ import annotations

import argparse

from ..rules.model import DENY
from . import arguments as shared
from . import entries


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entries.USAGE} [--for TIME] [--keep | --no-keep] [--kill] [--force]"
    entries.add_with_lifetime(parser)
    keep = parser.add_mutually_exclusive_group().add_argument
    keep(
        "--keep",
        action="store_true",
        default=None,
        help="fail if it cannot be kept through a restart, as it is by default",
    )
    keep("--no-keep", action="store_false", default=None, dest="keep", help="let it end at the next restart")
    parser.add_argument("--kill", action="store_true", help="also end their TCP connections")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    entries.execute(options, DENY)
