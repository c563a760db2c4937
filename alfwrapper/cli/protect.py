from __future__ import annotations

import argparse
import os

from ..addresses import values
from ..control.protect import changes, finding, storage, target_names, trials
from ..errors import Error, printable, say
from . import arguments as shared


def _trial_time(text: str) -> str:
    if values.duration(text) < values.SECOND:
        raise ValueError("nobody could confirm that fast; give a time like 2min")
    return text


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s TARGET [--try TIME] [--force] [--port PORTS] RULES\n"
        "       %(prog)s --confirm TARGET\n"
        "       %(prog)s --undo [--force] (TARGET | --all)"
    )
    add = parser.add_argument
    target = parser.add_argument_group("TARGET").add_argument
    target("name", nargs="?", type=shared.filled, metavar="UNIT", help="a service or socket unit, such as ssh.service")
    text = "every port that has no rules of its own; with no RULES, they are closed"
    target("--machine", action="append_const", dest="targets", const=target_names.MACHINE, default=[], help=text)
    text = "a Docker or Podman container; these rules replace those in its labels"
    named = shared.typed(target_names.of_container)
    target("--container", action="append", dest="targets", type=named, metavar="NAME", help=text)
    text = "enforce the rules in the labels of all containers"
    target("--containers", action="append_const", dest="targets", const=target_names.CONTAINERS, help=text)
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
    typed = target_names.as_typed(name)
    if policy:
        print(f"{typed} is filtered; the new rules are in {protected.written_to}. In force:")
    for line in (*(f"  {rule}" for rule in (policy.summary if policy else ())), *protected.report()):
        print(printable(line))
    if seconds:
        print(f"This is a trial, and is undone in {options.trial}. If a new connection works, keep the rules with:")
        print(f"  alfwrapper protect --confirm {typed}")


def _undo(name: str, force: bool) -> None:
    changes.undo(name, force)
    print(f"{target_names.as_typed(name)} is as it was before `protect`")


def _undo_all(force: bool) -> int:
    """A unit that fails does not keep the others protected."""
    if not storage.every():
        print("no unit has a drop-in from `protect`")
    status = 0
    for name in changes.protected_units():
        try:
            _undo(name, force)
        except Error as error:
            say(str(error))
            status = 2
    return status


def execute(options: argparse.Namespace) -> int:
    if (options.undo or options.confirm) and options.flags:
        raise Error(f"{'--undo' if options.undo else '--confirm'} takes no rules; leave them out")
    targets = [*filter(None, [options.name]), *options.targets]
    if options.all and (targets or not options.undo):
        raise Error("--all goes with --undo alone; write `alfwrapper protect --undo --all`")
    if not (options.all or targets):
        last = "--container NAME, or --all" if options.undo else "or --container NAME"
        raise Error(f"no unit or other target; give one like ssh.service, --machine, {last}")
    if len(targets) > 1:
        raise Error("`protect` takes one target; run it once for each")
    if options.targets == [target_names.CONTAINERS] and options.flags:
        raise Error("--containers takes the rules from labels; give these to one container, with --container NAME")
    if os.geteuid() != 0:
        raise Error("`protect` changes system units; run it as root")
    with trials.locked():
        if options.all:
            return _undo_all(options.force)
        name = targets[0]
        if options.name:
            name = finding.unit_name(name, is_protected=options.undo or options.confirm)
        if options.undo:
            _undo(name, options.force)
        elif options.confirm:
            print(f"{target_names.as_typed(name)} keeps its new rules; they are in {trials.confirm(name)}")
        else:
            _protect(name, options)
    return 0
