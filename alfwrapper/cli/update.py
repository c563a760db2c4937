from __future__ import annotations

import argparse

from ..control.updating import update_due, update_named
from ..errors import Error, printable, say


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--accept] [SET]..."
    text = "a set to fetch now; without any, the sets that are in use and due are fetched"
    parser.add_argument("sets", nargs="*", metavar="SET", help=text)
    text = "take the named sets' lists that were refused as too small, too large or otherwise unlike the last ones"
    parser.add_argument("--accept", action="store_true", help=text)


def execute(options: argparse.Namespace) -> int:
    names = [name.removeprefix("@") for name in options.sets]
    if options.accept and not names:
        raise Error("--accept needs the name of a set, as in `alfwrapper update --accept NAME`")
    status = 0
    for report in update_named(names, options.accept) if names else update_due():
        if report.failed:
            say(report.text)
            status = 1
        else:
            print(printable(report.text), flush=True)
    return status
