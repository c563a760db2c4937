from __future__ import annotations

import argparse

from .. import arguments as shared
from ..errors import Error, printable, warn
from ..rules import review
from ..rules.model import Place
from ..systemd import checks


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ([--xdp] RULES | --unit UNIT)"
    parser.add_argument("--unit", type=shared.filled, metavar="UNIT", help="a socket unit's name, or its file's path")
    parser.add_argument("--xdp", action="store_true", help="the rules are for `xdp attach`")
    shared.add_rules(parser, Place.SOCKET | Place.CGROUP | Place.XDP)


def execute(options: argparse.Namespace) -> None:
    if options.unit and (options.flags or options.xdp):
        raise Error("give rules or --unit, not both")
    origin = shared.origin(options, options.xdp)
    policy = shared.read(origin)
    if options.unit:
        checks.require_enforced(origin.read_unit())
    if policy.filter:
        from ..bpf.compiler.source import Source, locate

        Source(locate(policy.filter), {})
    for surprise in review.surprises(policy):
        warn(surprise)
    print("\n".join(map(printable, policy.summary)))
    print("ok" + "; the C filter and Set= are checked when they are loaded" * bool(policy.filter))
