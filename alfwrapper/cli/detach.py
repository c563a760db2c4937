from __future__ import annotations

import argparse

from ..enforce import files, running
from ..errors import printable
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME"
    shared.add_filter_name(parser)


def execute(options: argparse.Namespace) -> None:
    found = running.find(options.name)
    with files.locked(found.loaded):
        found = found.again()
        found.target.detach(found.loaded)
    print(printable(f"{found.name}: detached; its ports are no longer filtered"))
