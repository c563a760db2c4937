from __future__ import annotations

import argparse

from ..control.guard_and_detach import detach
from ..enforce import metadata, running
from ..enforce.targets import machine
from ..enforce.targets.base import RunningFilter
from ..enforce.targets.container import source_of
from ..errors import Error, printable
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--force]"
    shared.add_filter_name(parser)
    shared.add_force(parser)


def _source(each: RunningFilter) -> object:
    origin = metadata.read(each.loaded).origin
    return origin.unit, origin.flags


def _locked_sockets(group: list[RunningFilter]) -> list[str]:
    """Those that would keep the first filter's rules without it. A filter that is locked itself refuses to come off."""
    first, *others = group
    if first.target.is_locked:
        return []
    same = (each for each in others if each.target.is_locked and _source(each) == _source(first))
    targets = (target for each in (first, *same) for target in each.targets if target.is_locked)
    return sorted({str(entry.endpoint) for target in targets for entry in target.listeners})


def execute(options: argparse.Namespace) -> None:
    locked: list[str] = []

    def find() -> list[RunningFilter]:
        group = running.find_all(options.name)
        if source := source_of(group[0].loaded):
            fix = f"remove its labels, or run `alfwrapper protect --undo --container {source.container.name}`"
            raise Error(f"{options.name} is a container's filter, which follows its rules; {fix}")
        locked[:] = _locked_sockets(group)
        return [each for each in group if each.name == group[0].name]

    found = detach(find, shared.caution(options))[0]
    result = "its ports are no longer filtered"
    if found.loaded.is_machine:
        result = "ports with no rules of their own are open, until a reboot or `alfwrapper attach --machine`"
    elif found.is_own and machine.is_on():
        result = "its ports now fall under the machine's rules"
    if locked:
        result = f"its rules stay locked on {' '.join(locked)} until those sockets close, and elsewhere {result}"
    print(printable(f"{found.name}: detached; {result}"))
