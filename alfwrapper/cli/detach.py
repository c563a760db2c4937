from __future__ import annotations

import argparse

from ..control.guard_and_detach import detach
from ..enforce import running
from ..enforce.targets import machine
from ..enforce.targets.base import RunningFilter
from ..enforce.targets.container import source_of
from ..errors import Error, printable
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--force]"
    shared.add_filter_name(parser)
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    def find() -> list[RunningFilter]:
        group = running.find_all(options.name)
        if source := source_of(group[0].loaded):
            fix = f"remove its labels, or run `alfwrapper protect --undo --container {source.container.name}`"
            raise Error(f"{options.name} is a container's filter, which follows its rules; {fix}")
        return [each for each in group if each.name == group[0].name]

    found = detach(find, shared.caution(options))[0]
    result = "its ports are no longer filtered"
    if found.loaded.is_machine:
        result = "ports with no rules of their own are open, until a reboot or `alfwrapper attach --machine`"
    elif found.is_own and machine.is_on():
        result = "its ports now fall under the machine's rules"
    print(printable(f"{found.name}: detached; {result}"))
