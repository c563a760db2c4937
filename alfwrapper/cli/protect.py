from __future__ import annotations

import argparse
import os

from ..addresses import values
from ..control.protect import changes, finding, storage, trials
from ..errors import Error, printable, say
from . import arguments as shared


def _trial_time(text: str) -> str:
    if values.duration(text) < values.SECOND:
        raise ValueError("nobody could confirm that fast; give a time like 2min")
    return text


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s UNIT [--try TIME] [--force] [--port PORTS] RULES\n"
        "       %(prog)s --confirm UNIT\n"
        "       %(prog)s --undo (UNIT | --all)"
    )
    add = parser.add_argument
    add("name", nargs="?", type=shared.filled, metavar="UNIT", help="a service or socket unit, such as ssh.service")
    action = parser.add_mutually_exclusive_group().add_argument
    text = "go back to the earlier rules after this time, or at a reboot, unless --confirm is run"
    action("--try", dest="trial", type=shared.typed(_trial_time), metavar="TIME", help=text)
    action("--confirm", action="store_true", help="keep the rules that are on trial")
    action("--undo", action="store_true", help="remove the rules and drop-ins that protect added")
    add("--all", action="store_true", help="with --undo: every protected unit")
    add("--force", action="store_true", help="skip the checks for a lock-out, an opened port and a failing service")
    shared.add_rules(parser)
    shared.add_ports(parser)


def _protect(name: str, options: argparse.Namespace) -> None:
    protected = finding.by_name(name)
    seconds = values.duration(options.trial) / values.SECOND if options.trial else None
    policy = changes.protect(protected, shared.origin(options), options.force, seconds)
    path = storage.trial_path(protected.paths[0]) if seconds else protected.paths[0]
    print(f"{name} is filtered; the new rules are in {path}. In force:")
    for line in (*(f"  {rule}" for rule in policy.summary), *protected.report()):
        print(printable(line))
    if seconds:
        print(f"This is a trial, and is undone in {options.trial}. If a new connection works, keep the rules with:")
        print(f"  alfwrapper protect --confirm {name}")


def _undo(name: str) -> None:
    changes.undo(name)
    print(f"{name} is as it was before `protect`")


def _undo_all() -> int:
    """A unit that fails does not keep the others protected."""
    if not storage.every():
        print("no unit has a drop-in from `protect`")
    status = 0
    for name in changes.protected_units():
        try:
            _undo(name)
        except Error as error:
            say(str(error))
            status = 2
    return status


def execute(options: argparse.Namespace) -> int:
    if (options.undo or options.confirm) and options.flags:
        raise Error(f"{'--undo' if options.undo else '--confirm'} takes no rules; leave them out")
    if options.all and (options.name or not options.undo):
        raise Error("--all goes with --undo alone; write `alfwrapper protect --undo --all`")
    if not (options.all or options.name):
        raise Error(f"no unit; give one like ssh.service{', or --all' if options.undo else ''}")
    if os.geteuid() != 0:
        raise Error("`protect` changes system units; run it as root")
    with trials.locked():
        if options.all:
            return _undo_all()
        name = finding.unit_name(options.name, is_protected=options.undo or options.confirm)
        if options.undo:
            _undo(name)
        elif options.confirm:
            print(f"{name} keeps its new rules; they are in {trials.confirm(name)}")
        else:
            _protect(name, options)
    return 0
