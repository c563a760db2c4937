from __future__ import annotations

import argparse

from .. import arguments as shared
from ..errors import printable, warn
from ..operations.reloading import reload
from ..targets import running


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--force]"
    shared.add_filter_name(parser)
    text = "go on even if unlisted addresses are no longer dropped, or it locks out this SSH connection"
    parser.add_argument("--force", action="store_true", help=text)


def execute(options: argparse.Namespace) -> None:
    target = running.find(options.name)
    policy = reload(target, options.force)
    for warning in policy.warnings:
        warn(warning)
    print(printable(f"{target.name}: reloaded; address entries: {policy.entries}"))
