from __future__ import annotations

import argparse
import os
from typing import NoReturn

from ..addresses import listen
from ..control.run.starting import Request, start
from ..errors import Error
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--listen ADDRESS]... [--name NAME] [--user USER] [--inetd] [--port PORTS] RULES -- PROGRAM [ARG...]"
    )
    add = parser.add_argument
    add("--listen", action="append", type=shared.typed(listen.parse), default=[], metavar="ADDRESS",
        help="4242, 127.0.0.1:4242 or [::]:4242, with udp: in front for UDP. Without it, the rules apply to "
        "the sockets that are passed in LISTEN_FDS or on standard input; if you give no rules, those must already "
        "have a filter, which may be a dry run only with --dry-run. "
        "If no socket is passed, the rules cover every port that the program opens")  # fmt: skip
    shared.add_new_name(parser, "the unit's or the program's")
    add("--user", type=shared.filled, metavar="USER", help="run the program as this user")
    add("--inetd", action="store_true", help="run the program once per connection, on standard input and output")
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="the program and its arguments")
    shared.add_ports(parser)
    shared.add_rules(parser)


def execute(options: argparse.Namespace) -> NoReturn:
    first, *program = options.program or [""]
    if first != "--" or not program:
        raise Error(f"{first + ': ' if first else ''}end the rules with -- and then give the program")
    takes_dry_run = os.environ.get("ALFWRAPPER_DRY_RUN") == "yes"  # `protect --dry-run` sets it.
    if options.flags == [("DryRun", "yes")]:
        options.flags, takes_dry_run = [], True
    origin = shared.origin(options)
    start(Request(program, origin, options.listen, options.name, options.user, options.inetd, takes_dry_run))
