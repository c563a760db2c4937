from __future__ import annotations

import argparse

from ..control.apply import Caution
from ..control.reloading import reload_together
from ..enforce import running
from ..enforce.targets.base import RunningFilter
from ..enforce.targets.container import source_of
from ..errors import Error, printable, say, warn
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (NAME | --all) [--force]"
    add = parser.add_argument
    add("name", nargs="?", type=shared.filled, metavar="NAME", help="a filter's name or unit, as `status` shows it")
    add("--all", action="store_true", help="reload all of your filters; one that fails does not stop the others")
    shared.add_force(parser, "opens a closed port, or ")


def _reload(filters: list[RunningFilter], force: bool, label: str = "") -> None:
    policy = reload_together(filters, Caution.FORCED if force else Caution.RELOADED)
    if source := source_of(filters[0].loaded):
        from ..control.containers import rules_file

        rules_file.remember(source.container.unit)
    elif filters[0].loaded.is_machine:  # A dry run may have begun or ended.
        from ..control.containers import switching

        policy.warnings += switching.refresh() if switching.is_on() else []
    for warning in policy.warnings:
        warn(label + warning)
    for each in filters:
        print(printable(f"{each.name}: reloaded; address entries: {policy.entries}"), flush=True)


def _reload_all(force: bool) -> int:
    status = count = 0
    for group in running.groups():
        count, each = count + 1, group[0]
        if not each.is_own:
            say(f"{each.name}: skipped, because root does not read files that another user names")
            continue
        try:
            _reload(group, force, f"{each.name}: ")
        except (Error, OSError) as error:
            say(f"{each.name}: {str(error).removeprefix(f'{each.name}: ')}")
            status = 2
    if not count:
        print("no filters in this network namespace")
    return status


def execute(options: argparse.Namespace) -> int:
    if options.all == bool(options.name):
        raise Error("give either a filter's NAME or --all")
    if options.all:
        return _reload_all(options.force)
    _reload(running.find_all(options.name), options.force)
    return 0
