from __future__ import annotations

import argparse
import os
import sys

from ..errors import printable
from ..knock import keys
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE"
    parser.add_argument("file", type=shared.filled, metavar="FILE", help="the new file, which the key is named after")


def execute(options: argparse.Namespace) -> None:
    path = os.path.expanduser(options.file)  # The shells of Windows leave a tilde as it is.
    key = keys.generate(path)
    text = printable(f"wrote the key {key.name} to {path}; the server and the client each need a copy")
    # On Windows, a pipe has an old code page, which may lack the letters of a user's name.
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
