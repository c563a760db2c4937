from __future__ import annotations

import argparse

from .. import entry_arguments
from ..rules.model import ALLOW


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entry_arguments.USAGE} [--for TIME] [--keep]"
    entry_arguments.add_with_lifetime(parser)


def execute(options: argparse.Namespace) -> None:
    entry_arguments.execute(options, ALLOW)
