"""What allow, deny and forget share."""

from __future__ import annotations

import argparse
from typing import Callable

from .. import arguments as shared
from ..errors import Error, warn
from ..parsing import values
from ..parsing.prefixes import Prefix, parse_prefixes
from ..state import files, live
from ..state.judge import Judge
from ..targets import running
from . import lockout

Edit = Callable[[live.Entries, list[live.Target]], live.Entries]


def arguments(parser: argparse.ArgumentParser, timed: bool) -> None:
    shared.add_filter_name(parser)
    add = parser.add_argument
    add("prefixes", nargs="*", metavar="PREFIX", help="addresses, prefixes, or words such as private")
    add("--port", action="extend", type=shared.typed(values.port_range), default=[], metavar="PORTS",
        help="for XDP: destination ports, like 23 or 6000-6063:tcp")  # fmt: skip
    if timed:
        add(
            "--for",
            dest="time",
            type=shared.typed(values.duration),
            metavar="TIME",
            help="how long it lasts (for good)",
        )


def prefixes(options: argparse.Namespace, warn: Callable[[str], None] = lambda _: None) -> list[Prefix]:
    text = " ".join(options.prefixes)
    try:
        return parse_prefixes(text, warn) if options.prefixes else []
    except ValueError as error:
        raise Error(f"{text[:200]}: {error}") from None


def change(options: argparse.Namespace, target: running.RunningFilter, edit: Edit, guarded: bool) -> live.Entries:
    """Gives the entries as they were. When `guarded`, it refuses to lock out this SSH connection."""
    targets: list[live.Target] = [*prefixes(options, warn), *(slot for slots in options.port for slot in slots)]
    if not targets:
        raise Error("give a prefix, or for XDP a --port")
    if options.port and "ports" not in target.loaded:
        raise Error(f"--port: {target.name} filters a socket, and only XDP has port rules; give a prefix")
    with files.locked(target.loaded):
        before = live.read(target.loaded)
        after = edit(before, targets)
        if guarded and (session := lockout.session()):
            lockout.check_change(session, target.targets, Judge(target.loaded, after))
        live.write(target.loaded, before, after)
    return before
