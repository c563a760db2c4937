from __future__ import annotations

import argparse

from ..errors import printable
from ..knock import keys
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE"
    parser.add_argument("file", type=shared.filled, metavar="FILE", help="the new file, which the key is named after")


def execute(options: argparse.Namespace) -> None:
    key = keys.generate(options.file)
    print(printable(f"wrote the key {key.name} to {options.file}; the server and the client each need a copy"))
