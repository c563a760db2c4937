from __future__ import annotations

import argparse

from .. import arguments as shared
from ..errors import Error, say, warn
from ..kernel import diag, sockets
from ..parsing import values
from ..process import processes
from ..systemd import checks, manager, units
from ..targets import adoption
from ..targets.base import Job


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --unit UNIT [--verify]\n       %(prog)s --pid PID --port PORT [--name NAME] RULES"
    add = parser.add_argument
    add("--unit", type=shared.filled, metavar="UNIT", help="a socket unit with an [X-Alfwrapper] section")
    add("--verify", action="store_true", help="attach nothing, and fail unless the unit's sockets are filtered")
    add("--pid", action="append", type=shared.typed(lambda text: values.number(text, 1, 2**22, "a PID")), metavar="PID",
        help="a running program")  # fmt: skip
    add("--port", action="append", type=shared.typed(values.port), metavar="PORT", help="its port; repeat it for more")
    shared.add_new_name(parser, "the unit's or the program's")
    shared.add_rules(parser)


def _unit(options: argparse.Namespace) -> None:
    unit = manager.UnitProperties(units.full_name(options.unit))
    if options.verify:
        manager.verify(unit)
        return
    origin = unit.origin()
    checks.require_no_stray_rules(origin.read_unit())
    name = options.name or values.as_name(unit.name.removesuffix(".socket"))
    job = Job(shared.read(origin), origin, name, bool(options.name), unit.name)
    adoption.adopt(job, manager.unit_sockets(unit))


def _process(options: argparse.Namespace) -> None:
    origin = shared.origin(options)
    policy = shared.read(origin)
    pid, ports = options.pid[0], sorted(set(options.port))
    listeners = [sock for port in ports for sock in processes.listeners(pid, port)]
    with open(f"/proc/{pid}/comm", errors="replace") as file:
        name = options.name or values.as_name(file.read().strip())
    earlier = {
        entry.cookie
        for where in map(sockets.endpoint, listeners)
        for entry in (diag.connections(where.family, where.packed, where.port) if where.tcp else ())
        if entry.inode
    }
    adoption.adopt(Job(policy, origin, name, bool(options.name)), listeners)
    print(f"filtered {len(listeners)} socket{'s' * (len(listeners) > 1)}, until the program closes them")
    cookies = set(map(sockets.cookie, listeners))
    for other in {entry.endpoint for entry in diag.listeners() if entry.port in ports and entry.cookie not in cookies}:
        warn(f"another program listens on {other}, and this filter is not on it")
    if earlier:
        say(f"{len(earlier)} earlier connections stay open; `alfwrapper deny --kill` ends a source's")


def execute(options: argparse.Namespace) -> None:
    if options.unit and not (options.pid or options.port or options.flags):
        _unit(options)
    elif len(options.pid or ()) == 1 and options.port and not (options.unit or options.verify):
        _process(options)
    else:
        raise Error("give --unit alone, whose rules are in the unit, or one --pid and --port with rules")
