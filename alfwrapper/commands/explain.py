from __future__ import annotations

import argparse

from .. import arguments as shared
from ..errors import Error, printable
from ..parsing import prefixes, values
from ..rules import verdict
from ..rules.model import Place


def _slot(text: str) -> int:
    slots = values.port_range(text)[0]
    if len(slots) > 1:
        raise ValueError("give one port")
    return slots[0]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ADDRESS [--via INTERFACE] [--port PORT] ([--xdp] RULES | --unit UNIT | --name NAME)"
    add = parser.add_argument
    add("address", type=shared.typed(prefixes.parse_address), metavar="ADDRESS", help="the client's address")
    add("--via", type=shared.typed(values.interface), metavar="INTERFACE", help="where its packets arrive")
    add("--port", type=shared.typed(_slot), metavar="PORT", help="for XDP: the destination, like 53:udp, or 23 for TCP")
    add("--unit", type=shared.filled, metavar="UNIT", help="a socket unit's name, or its file's path")
    add("--name", type=shared.filled, metavar="NAME", help="a running filter, with its live entries and grants")
    add("--xdp", action="store_true", help="the rules are for `xdp attach`")
    shared.add_rules(parser, Place.SOCKET | Place.CGROUP | Place.XDP)


def execute(options: argparse.Namespace) -> int:
    if sum(map(bool, (options.flags, options.unit, options.name))) != 1:
        raise Error("give one of: rules, --unit UNIT, --name NAME")
    if options.name:
        from ..state import judge
        from ..targets import running

        result = judge.Judge(running.find(options.name).loaded)(options.address, options.port, options.via or "")
    else:
        policy = shared.read(shared.origin(options, options.xdp))
        port = None if options.port is None else verdict.configured_port(policy, options.port)
        listed = verdict.configured(policy, options.address)
        result = verdict.decide(verdict.RuleFacts.of(policy), listed, options.via or "", port=port)
    print(printable(f"{'pass' if result.passes else 'drop'} {options.address}: {result.why}"))
    return 0 if result.passes else 1
