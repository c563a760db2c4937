from __future__ import annotations

import argparse
import json
from collections import Counter
from typing import TYPE_CHECKING

from ..addresses import listen, values
from ..errors import say, warn
from ..rules.model import Place
from . import arguments as shared

if TYPE_CHECKING:
    from ..report.replay.player import Result


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CAPTURE [--listen ADDRESS]... [--via INTERFACE] [--port PORTS] RULES [--json]"
    add = parser.add_argument
    add("capture", type=shared.filled, metavar="CAPTURE", help="a pcap or pcapng file, as from `tcpdump -w`")
    add("--listen", action="append", type=shared.typed(listen.parse), default=[], metavar="ADDRESS",
        help="judge only packets to this address of the service, like 22 or udp:53 (default: all)")  # fmt: skip
    add("--via", type=shared.typed(values.interface), metavar="INTERFACE", help="the interface that they arrived on")
    add("--json", action="store_true", help="print one JSON object per packet")
    shared.add_ports(parser)
    shared.add_rules(parser, Place.SOCKET)


def _as_json(result: Result) -> str:
    packet, transport = result.packet, result.packet.transport
    return json.dumps(
        {
            "number": packet.number,
            "source": packet.source,
            "verdict": "pass" if result.passes else "drop",
            "reason": result.reason,
            "dry_run": result.dry_run,
            "protocol": transport and ("tcp" if transport.source.tcp else "udp"),
            "source_port": transport and transport.source.port,
            "destination": packet.destination,
            "port": transport and transport.destination.port,
        }
    )


def _verdict(result: Result) -> str:
    return "would drop" if result.dry_run else "pass" if result.passes else "drop"


def _as_text(result: Result) -> str:
    packet = result.packet
    destination = packet.transport.destination if packet.transport else packet.destination
    path = f"{packet.source} > {destination}" if packet.source else "not IP"
    return f"{packet.number:<5} {_verdict(result):10} {result.reason:12} {path}"


def execute(options: argparse.Namespace) -> None:
    from ..report.replay.player import UNFILTERED, Player

    origin = shared.origin(options)
    policy = origin.read()
    player = Player(options.capture, policy, origin, options.listen, options.via)
    totals, is_any_judged = Counter({"pass": 0, "drop": 0}), False
    for result in player.play():
        print(_as_json(result) if options.json else _as_text(result))
        totals[_verdict(result)] += 1
        is_any_judged = is_any_judged or result.reason != UNFILTERED
    if not options.json:
        print(f"total: {', '.join(f'{count} {verdict}' for verdict, count in totals.items())}")
    print(end="", flush=True)
    for note in (*policy.warnings, *player.caveats()):
        warn(note)
    if not any(totals.values()):
        say(f"{options.capture} holds no packets")
    elif not is_any_judged:
        warn("no packet reached the filter; if you gave --listen, check its port, and put udp: before a UDP one")
