from __future__ import annotations

import argparse

from ..rules.model import ALLOW
from . import entries


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entries.USAGE} [--for TIME] [--keep]"
    entries.add_with_lifetime(parser)


def execute(options: argparse.Namespace) -> None:
    entries.execute(options, ALLOW)
