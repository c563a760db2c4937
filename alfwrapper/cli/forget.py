from __future__ import annotations

import argparse

from ..rules.model import NOT_LISTED
from . import arguments as shared
from . import entries


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entries.USAGE} [--all] [--timed-deny] [--force]"
    entries.add(parser, "release only this tag; the entry stays while anyone else asks for it")
    parser.add_argument(
        "--all", action="store_true", help="with --tag, and in place of prefixes: all entries of that tag"
    )
    parser.add_argument("--timed-deny", action="store_true", help="lift only a deny that has a time, such as a ban")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    entries.execute(options, NOT_LISTED)
