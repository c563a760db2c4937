from __future__ import annotations

import argparse

from ..rules.model import ALLOW
from . import entries


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{entries.USAGE} [--for TIME] [--keep]"
    entries.add_with_lifetime(parser)
    parser.add_argument("--keep", action="store_true", default=None, help="keep it through a restart and a reboot")


def execute(options: argparse.Namespace) -> None:
    entries.execute(options, ALLOW)
