from __future__ import annotations

import argparse

from ..addresses import prefixes, values
from ..errors import Error, printable
from ..report import explaining
from ..rules.model import Place
from . import arguments as shared


def _slots(text: str) -> list[int]:
    """TCP is first, if no protocol is given."""
    ranges = values.port_range(text)
    if len(ranges[0]) > 1:
        raise ValueError("give one port")
    return [each[0] for each in ranges]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s ADDRESS [--via INTERFACE] --port PORT\n"
        "       %(prog)s ADDRESS [--via INTERFACE | --outgoing] [--port PORT] "
        "([--xdp] RULES | --unit UNIT | --name NAME)"
    )
    add = parser.add_argument
    text = "the client's address, or with --outgoing the destination's"
    add("address", type=shared.typed(prefixes.parse_address), metavar="ADDRESS", help=text)
    add("--via", type=shared.typed(values.interface), metavar="INTERFACE", help="where its packets arrive")
    add("--outgoing", action="store_true", help="ask whether the service may connect or send to the address")
    text = "the destination port, like 53:udp, or 443 for TCP; with nothing else, ask whatever listens there"
    add("--port", type=shared.typed(_slots), metavar="PORT", help=text)
    add("--unit", type=shared.filled, metavar="UNIT", help="a socket unit or a service, by name or by its file's path")
    add("--name", type=shared.filled, metavar="NAME", help="a running filter, with its live entries and grants")
    add("--xdp", action="store_true", help="the rules are for `xdp attach`")
    shared.add_rules(parser, Place.SOCKET | Place.CGROUP | Place.XDP)


def _ask_listeners(question: explaining.Question, slots: list[int]) -> int:
    from ..report import reaching

    answers = reaching.answers(question, slots)
    lines = []
    for answer in answers:
        lines.append(f"{'pass' if answer.passes else 'drop'} {question.address}: {answer.why}")
        lines += [f"  The listener is {answer.listener}."] if answer.listener else []
    if commands := dict.fromkeys(command for answer in answers for command in answer.commands):
        lines += ["To let it in, run:", *(f"  {command}" for command in commands)]
    print("\n".join(map(printable, lines)))
    return 0 if all(answer.passes for answer in answers) else 1


def execute(options: argparse.Namespace) -> int:
    sources = sum(map(bool, (options.flags, options.unit, options.name)))
    if sources > 1 or (not sources and (options.outgoing or options.xdp)):
        raise Error("give one of: rules, --unit UNIT, --name NAME")
    if not (sources or options.port):
        raise Error("give --port PORT to ask whatever listens there, or one of: rules, --unit UNIT, --name NAME")
    if options.outgoing and (options.via or options.xdp):
        raise Error("--via and --xdp are about incoming packets; leave them out, or leave out --outgoing")
    if options.outgoing and options.port is None:
        raise Error("outgoing rules depend on the destination port; add --port PORT")
    slot = options.port[0] if options.port else None
    question = explaining.Question(options.address, slot, options.via or "", options.outgoing)
    if not sources:
        return _ask_listeners(question, options.port)
    if options.name:
        from ..enforce import running

        result = explaining.by_filter(running.find(options.name), question)
    else:
        result = explaining.by_rules(shared.read(shared.origin(options, options.xdp)), question)
    failure = "refuse" if options.outgoing else "drop"
    print(printable(f"{'pass' if result.passes else failure} {options.address}: {result.why}"))
    return 0 if result.passes else 1
