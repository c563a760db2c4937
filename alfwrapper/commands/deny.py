from __future__ import annotations

import argparse
from functools import partial

from .. import arguments as shared
from ..operations import changing, kill
from ..rules.model import DENY
from ..state import live
from ..targets import running


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME PREFIX... [--port PORTS] [--for TIME] [--kill] [--force]"
    changing.arguments(parser, timed=True)
    parser.add_argument("--kill", action="store_true", help="also end their TCP connections")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    target = running.find(options.name)
    ends_connections = options.kill and not target.target.judges_every_packet
    if ends_connections:
        kill.require_possible()
    edit = partial(live.changed, listing=DENY, duration=options.time)
    changing.change(options, target, edit, guarded=not options.force)
    if ends_connections:
        print(f"connections ended: {kill.end_connections(target, changing.prefixes(options))}")
