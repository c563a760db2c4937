from __future__ import annotations

import argparse

from ..addresses import prefixes, values
from ..errors import Error, printable
from ..report import explaining
from ..rules.model import Place
from . import arguments as shared


def _slot(text: str) -> int:
    slots = values.port_range(text)[0]
    if len(slots) > 1:
        raise ValueError("give one port")
    return slots[0]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s ADDRESS [--via INTERFACE | --outgoing] [--port PORT] ([--xdp] RULES | --unit UNIT | --name NAME)"
    )
    add = parser.add_argument
    text = "the client's address, or with --outgoing the destination's"
    add("address", type=shared.typed(prefixes.parse_address), metavar="ADDRESS", help=text)
    add("--via", type=shared.typed(values.interface), metavar="INTERFACE", help="where its packets arrive")
    add("--outgoing", action="store_true", help="ask whether the service may connect or send to the address")
    add("--port", type=shared.typed(_slot), metavar="PORT", help="the destination port, like 53:udp, or 443 for TCP")
    add("--unit", type=shared.filled, metavar="UNIT", help="a socket unit or a service, by name or by its file's path")
    add("--name", type=shared.filled, metavar="NAME", help="a running filter, with its live entries and grants")
    add("--xdp", action="store_true", help="the rules are for `xdp attach`")
    shared.add_rules(parser, Place.SOCKET | Place.CGROUP | Place.XDP)


def execute(options: argparse.Namespace) -> int:
    if sum(map(bool, (options.flags, options.unit, options.name))) != 1:
        raise Error("give one of: rules, --unit UNIT, --name NAME")
    if options.outgoing and (options.via or options.xdp):
        raise Error("--via and --xdp are about incoming packets; leave them out, or leave out --outgoing")
    if options.outgoing and options.port is None:
        raise Error("outgoing rules depend on the destination port; add --port PORT")
    question = explaining.Question(options.address, options.port, options.via or "", options.outgoing)
    if options.name:
        from ..enforce import running

        result = explaining.by_filter(running.find(options.name), question)
    else:
        result = explaining.by_rules(shared.read(shared.origin(options, options.xdp)), question)
    failure = "refuse" if options.outgoing else "drop"
    print(printable(f"{'pass' if result.passes else failure} {options.address}: {result.why}"))
    return 0 if result.passes else 1
