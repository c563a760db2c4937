from __future__ import annotations

import argparse

from ..errors import say
from ..report import showing
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [NAME]"
    text = "a unit, a container, `machine`, or a filter's name (default: all of them)"
    parser.add_argument("name", nargs="?", type=shared.filled, metavar="NAME", help=text)


def execute(options: argparse.Namespace) -> int:
    failures: list[str] = []
    found = [showing.one(options.name)] if options.name else list(showing.every(failures))
    found.sort(key=lambda each: (not each.target, each.target))
    texts = [showing.text(each, is_alone=bool(options.name)) for each in found]
    print("\n".join(texts) or "# No rules are in force.\n", end="")
    for failure in failures:
        say(f"left out: {failure}")
    return 2 if failures else 0
