from __future__ import annotations

import argparse
import os
from functools import partial

from ..addresses import values
from ..addresses.ports import Ports
from ..control.protect import changes, finding, target_files, target_names, trials
from ..control.protect.base import Protected
from ..control.protect.changes import Outcome
from ..control.protect.editing import Edit, How
from ..errors import Error, collected_warnings, say
from ..rules.model import Place
from ..systemd.origin import PORTS, RULES_FILE
from . import arguments as shared
from . import protect_output as output


def _trial_time(text: str) -> str:
    if values.duration(text) < values.SECOND:
        raise ValueError("nobody could confirm that fast; give a time like 2min")
    return text


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s TARGET [--add | --remove] [--try TIME] [--diff] [--json] [--port PORTS] RULES\n"
        "       %(prog)s --rules FILE [--try TIME] [--diff] [--json]\n"
        "       %(prog)s --confirm (TARGET | --all)\n"
        "       %(prog)s --undo (TARGET | --all)"
    )
    target = parser.add_argument_group("TARGET").add_argument
    target("name", nargs="?", type=shared.filled, metavar="UNIT", help="a service or socket unit, such as ssh.service")
    text = "every port that has no rules of its own; with no RULES, they are closed"
    target("--machine", action="append_const", dest="targets", const=target_names.MACHINE, default=[], help=text)
    text = "a Docker or Podman container; these rules replace those in its labels"
    named = shared.typed(target_names.of_container)
    target("--container", action="append", dest="targets", type=named, metavar="NAME", help=text)
    text = "enforce the rules in the labels of all containers"
    target("--containers", action="append_const", dest="targets", const=target_names.CONTAINERS, help=text)
    edit = parser.add_mutually_exclusive_group().add_argument
    text = "add these rules; without --add, they replace the earlier ones for the same ports"
    edit("--add", action="store_const", dest="how", const=How.ADD, help=text)
    text = "remove these rules, or with --port alone, the section for those ports"
    edit("--remove", action="store_const", dest="how", const=How.REMOVE, help=text)
    action = parser.add_mutually_exclusive_group().add_argument
    text = "go back to the earlier rules after this time, or at a reboot, unless --confirm is run"
    action("--try", dest="trial", type=shared.typed(_trial_time), metavar="TIME", help=text)
    action("--confirm", action="store_true", help="keep the rules that are on trial")
    action("--undo", action="store_true", help="remove the rules and drop-ins that protect added")
    add = parser.add_argument
    add("--all", action="store_true", help="with --undo or --confirm: every target that has rules, or is on trial")
    add("--diff", action="store_true", help="show what would be added and removed, and change nothing")
    add("--json", action="store_true", help="print JSON, with the fields changed, added and removed")
    add("--force", action="store_true", help="skip the checks for a lock-out, an opened port and a failing service")
    shared.add_rules(parser, Place.SOCKET | Place.CGROUP | Place.MACHINE)
    shared.add_ports(parser)


def _lone_file(options: argparse.Namespace) -> str:
    """A rules file that is given with no other rules, and so may name its targets."""
    key, path = options.flags[0] if len(options.flags) == 1 else ("", "")
    return path if key == RULES_FILE and not path.endswith((".socket", ".service")) else ""


def _check_command_line(options: argparse.Namespace) -> None:
    targets = [*filter(None, [options.name]), *options.targets]
    step = "--undo" if options.undo else "--confirm" if options.confirm else ""
    if step and (options.flags or options.how):
        raise Error(f"{step} takes no rules; leave them out{', or use --remove alone' if options.undo else ''}")
    if options.confirm and options.diff:
        raise Error("--confirm changes no rule, so it has no --diff; `alfwrapper show` prints the rules on trial")
    if options.all and (targets or not step):
        raise Error("--all goes with --undo or --confirm alone; write `alfwrapper protect --undo --all`")
    if not (options.all or targets or _lone_file(options)):
        last = "--container NAME, or --all" if step else "or --container NAME"
        raise Error(f"no unit or other target; give one like ssh.service, --machine, {last}")
    if len(targets) > 1:
        raise Error("`protect` takes one target; run it once for each")
    if options.targets == [target_names.CONTAINERS] and options.flags:
        raise Error("--containers takes the rules from labels; give these to one container, with --container NAME")
    may_be_bare = step or (not options.how and options.targets in ([target_names.MACHINE], [target_names.CONTAINERS]))
    if not (options.flags or may_be_bare):
        raise Error("no rules; give some, like --allow localhost")


def _name(options: argparse.Namespace) -> str:
    """Empty if no target is given."""
    if options.name:
        return finding.unit_name(options.name, is_protected=options.undo or options.confirm)
    return next(iter(options.targets), "")


def _edit_from_flags(options: argparse.Namespace) -> Edit:
    if not options.flags or any(key != PORTS for key, _ in options.flags):
        return Edit(options.how or How.REPLACE, shared.origin(options).settings())
    text = " ".join(value for _, value in options.flags)
    try:
        ports = str(Ports.parse(text))
    except ValueError as error:
        raise Error(f"{PORTS} {text[:200]}: {error}") from None
    if options.how is not How.REMOVE:
        raise Error(f"{PORTS} {text[:200]} has no rules; say who may get in, like --allow private or --allow any")
    return Edit(How.REMOVE, [], ports)


def _edits(options: argparse.Namespace) -> dict[str, Edit]:
    """By target. The machine is last, so that it closes no port that another target is about to open."""
    if not (path := _lone_file(options)):
        return {_name(options): _edit_from_flags(options)}
    found, name = target_files.read(path), _name(options)
    if not name and "" in found:
        raise Error(f"{path} names no target; give a unit like ssh.service, --machine, or --container NAME")
    if name and name not in found and len(found) > 1:
        raise Error(f"{path} has no {target_files.header(name)}; it has {', '.join(found)}")
    how = options.how or (How.REPLACE if "" in found else How.RESTORE)
    if name:
        return {name: Edit(how, found.get(name, next(iter(found.values()))))}
    return {each: Edit(how, found[each]) for each in sorted(found, key=lambda each: each == target_names.MACHINE)}


def _apply(
    name: str, edit: Edit, options: argparse.Namespace, only_looks: bool, earlier: list[Outcome]
) -> tuple[Protected, Outcome]:
    """What the machine closes, and whom that locks out, is known only once the `earlier` targets have changed."""
    protected = finding.by_name(name)
    protected.edit = edit
    is_too_early = name == target_names.MACHINE and only_looks and any(each.is_changed for each in earlier)
    if name == target_names.MACHINE and (options.diff or not only_looks) and not is_too_early:
        protected.announce = partial(
            output.print_closing, given=[] if edit.how is How.REMOVE else edit.rules, is_json=options.json
        )
    seconds = values.duration(options.trial) / values.SECOND if options.trial else None
    force = options.force or is_too_early
    return protected, changes.protect(protected, force, seconds, only_looks)


def _as_meant(name: str, edit: Edit, options: argparse.Namespace) -> Edit:
    """People expect a second --allow to add, and scripts expect it to replace. So a person is asked.

    The lock is not held meanwhile, because the end of a trial needs it.
    """
    is_settled = options.force or options.diff or options.json or RULES_FILE in dict(options.flags)
    if edit.how is not How.REPLACE or is_settled or not output.has_person():
        return edit
    lost = changes.clients_replaced(finding.by_name(name), edit)
    return edit._replace(how=How.ADD) if lost and output.wants_to_keep(name, lost) else edit


def _protect(options: argparse.Namespace, outcomes: list[Outcome]) -> None:
    edits = {name: _as_meant(name, edit, options) for name, edit in _edits(options).items()}
    with trials.locked():
        if len(edits) > 1 and not options.diff:
            with collected_warnings():  # A mistake in the last target must not leave the others changed.
                looks: list[Outcome] = []
                for name in edits:
                    looks.append(_apply(name, edits[name], options, True, looks)[1])
        for name, edit in edits.items():
            protected, outcome = _apply(name, edit, options, options.diff, outcomes)
            outcomes.append(outcome)
            if not options.json:
                output.print_change(protected, outcome, options.diff)
    if options.trial and not (options.json or options.diff):
        output.print_trial([each.name for each in outcomes if each.is_changed], options.trial)


def _undo(name: str, options: argparse.Namespace) -> Outcome:
    outcome = changes.outcome_of_undo(name)
    if not options.diff:
        changes.undo(name, options.force)
    if not options.json:
        output.print_undo(outcome, options.diff)
    return outcome


def _confirm(name: str, options: argparse.Namespace) -> Outcome:
    path = changes.confirm(name)
    if not options.json:
        output.print_confirmed(name, path)
    return Outcome(name, bool(path), [], [])


def _undo_or_confirm(options: argparse.Namespace, outcomes: list[Outcome]) -> int:
    """With --all, a target that fails does not hold up the others."""
    step, status = _undo if options.undo else _confirm, 0
    if not options.all:
        outcomes.append(step(_name(options), options))
        return status
    for name in changes.undoable_targets() if options.undo else changes.tried_targets():
        try:
            outcomes.append(step(name, options))
        except Error as error:
            say(str(error))
            status = 2
    if not (outcomes or status) and options.confirm:
        raise Error("nothing is on trial; if the time ran out, run `alfwrapper protect` with --try again")
    if not (outcomes or status or options.json):
        print("nothing has rules from `protect`")
    return status


def execute(options: argparse.Namespace) -> int:
    _check_command_line(options)
    if os.geteuid() != 0:
        raise Error("`protect` changes the system's rules; run it as root")
    outcomes, status = list[Outcome](), 0
    if options.undo or options.confirm:
        with trials.locked():
            status = _undo_or_confirm(options, outcomes)
    else:
        _protect(options, outcomes)
    if options.json:
        output.print_json(outcomes, names_targets=not (options.name or options.targets))
    return status
