from __future__ import annotations

import argparse

from ..control.guard_and_detach import detach
from ..enforce import running
from ..enforce.targets.base import RunningFilter
from ..errors import printable
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME"
    shared.add_filter_name(parser)


def execute(options: argparse.Namespace) -> None:
    def find() -> list[RunningFilter]:
        group = running.find_all(options.name)
        return [each for each in group if each.name == group[0].name]

    print(printable(f"{detach(find)[0].name}: detached; its ports are no longer filtered"))
