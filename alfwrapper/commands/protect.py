from __future__ import annotations

import argparse

from .. import arguments as shared
from ..errors import Error, printable
from ..systemd.protect.socket_unit import ProtectedSocket
from ..systemd.units import full_name


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s UNIT [--force] RULES\n       %(prog)s --undo UNIT"
    parser.add_argument("socket", metavar="UNIT", help="a socket unit, such as ssh.socket")
    parser.add_argument("--undo", action="store_true", help="take back all that protect did")
    shared.add_force(parser)
    shared.add_rules(parser)


def execute(options: argparse.Namespace) -> None:
    if options.undo and options.flags:
        raise Error("--undo takes no rules; leave them out")
    pair = ProtectedSocket(full_name(options.socket))
    name = pair.name
    if options.undo:
        pair.undo()
        print(f"{name} is as it was before `protect`")
    else:
        policy = pair.protect(shared.origin(options), options.force)
        print(f"{name} is filtered; the new rules are in {pair.paths[0]}. In force:")
        print("\n".join(f"  {printable(rule)}" for rule in policy.summary))
