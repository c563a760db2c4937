from __future__ import annotations

import argparse

from ..operations import entry_options
from ..rules.model import ALLOW


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entry_options.USAGE} [--for TIME] [--keep]"
    entry_options.add_with_lifetime(parser)


def execute(options: argparse.Namespace) -> None:
    entry_options.execute(options, ALLOW)
