from __future__ import annotations

import argparse
from functools import partial

from .. import arguments as shared
from ..errors import warn
from ..operations import changing
from ..rules.model import NOT_LISTED
from ..state import live, metadata
from ..targets import running


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME PREFIX... [--port PORTS] [--timed-deny] [--force]"
    changing.arguments(parser, timed=False)
    parser.add_argument("--timed-deny", action="store_true", help="lift only a deny that has a time, such as a ban")
    shared.add_force(parser)


def execute(options: argparse.Namespace) -> None:
    target = running.find(options.name)
    known = metadata.read(target.loaded)
    edit: changing.Edit = partial(live.changed, listing=NOT_LISTED, duration=None)
    if options.timed_deny:
        edit = live.without_timed_denies
    before = changing.change(options, target, edit, guarded=not options.force)
    for prefix in () if options.timed_deny else changing.prefixes(options):
        if not live.forget_grants(target.loaded, known, prefix) and prefix not in before:
            warn(f"{prefix} had no live entry or grant; a configured rule goes by editing it, then `reload`")
