from __future__ import annotations

import argparse

from ..policy.model import DENY
from ..state import running
from . import changing
from . import options as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME PREFIX... [--port PORTS] [--for TIME] [--kill] [--force]"
    changing.arguments(parser, timed=True)
    parser.add_argument("--kill", action="store_true", help="also end their TCP connections")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    target = running.find(options.name)
    if not options.kill:
        changing.change(options, target, DENY)
        return
    from ..state import kill
    from ..system import lockout

    denied = changing.prefixes(options)
    kill.require_possible(target)
    session = None if options.force else lockout.session()
    ports = {entry.port for entry in target.sockets}
    if session and session.port in ports and any(prefix.covers(session.client) for prefix in denied):
        raise session.refusal("--kill would end it")
    changing.change(options, target, DENY)
    print(f"connections ended: {kill.end_connections(target, denied)}")
