from __future__ import annotations

import argparse

from ..enforce import metadata
from ..errors import Error, printable, warn
from ..rules import review
from ..rules.model import Place
from ..systemd import checks, companion, steering
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ([--xdp] [--port PORTS] RULES | --unit UNIT)"
    parser.add_argument("--unit", type=shared.filled, metavar="UNIT", help="a unit's name, or its file's path")
    parser.add_argument("--xdp", action="store_true", help="the rules are for `xdp attach`")
    shared.add_ports(parser)
    shared.add_rules(parser, Place.SOCKET | Place.CGROUP | Place.XDP)


def execute(options: argparse.Namespace) -> None:
    if options.unit and (options.flags or options.xdp):
        raise Error("give rules or --unit, not both")
    origin = shared.origin(options, options.xdp)
    policy = origin.read()
    metadata.image(policy, origin, "")  # It refuses rules that fit no table.
    variants: list[str] = []
    if options.unit:
        checks.require_enforced(unit := origin.read_unit())
        steering.require_none(unit)
        if companion.can_be_skipped(unit):
            warn(f"a start that skips dependencies would have no filter; add {companion.ASSERTION.strip()} to [Unit]")
        variants = sorted({"tcp" if address.tcp else "udp" for address in checks.addresses(unit)})
    limits = ""
    if policy.filter:
        from ..report.filter_check import check_filter

        limits = check_filter(policy, variants)
    for warning in dict.fromkeys((*policy.warnings, *review.at_start(policy), *review.surprises(policy))):
        warn(warning)
    print("\n".join(map(printable, (*policy.summary, *policy.descriptions))))
    print(f"ok; {limits}" if limits else "ok")
