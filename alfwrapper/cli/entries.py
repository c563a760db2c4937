"""The command line that allow, deny and forget share."""

from __future__ import annotations

import argparse
import re
import sys

from ..addresses import values
from ..addresses.prefixes import Prefix, from_code, parse_prefixes
from ..control import entries
from ..enforce.live import Subject
from ..enforce.stored import claims
from ..errors import Error, warn
from . import arguments as shared

USAGE = "%(prog)s NAME (PREFIX... | --from FILE) [--port PORTS] [--tag TAG]"


def add(parser: argparse.ArgumentParser, tag_help: str) -> None:
    parser.set_defaults(time=None, keep=None, all=False, timed_deny=False, kill=False, force=False)
    shared.add_filter_name(parser)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="addresses, prefixes, or words such as private")
    parser.add_argument(
        "--from", dest="files", action="append", default=[], type=shared.filled, metavar="FILE",
        help="read the prefixes from a list file, or with - from standard input",
    )  # fmt: skip
    parser.add_argument(
        "--port", action="extend", type=shared.typed(values.port_range), default=[], metavar="PORTS",
        help="for XDP: destination ports, like 23 or 6000-6063:tcp",
    )  # fmt: skip
    parser.add_argument("--tag", type=shared.typed(claims.parse_tag), metavar="TAG", help=tag_help)


def add_with_lifetime(parser: argparse.ArgumentParser) -> None:
    add(parser, "label the entry; it stays until all of its tags are forgotten or have expired")
    parser.add_argument(
        "--for", dest="time", type=shared.typed(values.duration), metavar="TIME", help="how long it lasts (no limit)"
    )


def _listed(path: str, listing: int) -> list[Prefix]:
    """An empty list changes nothing, so a pipeline that has found nothing succeeds."""
    from ..addresses import lists
    from ..rules.files import require_verdict
    from ..rules.model import DENY, NOT_LISTED

    if path == "-":
        entries = lists.parse_list(sys.stdin.buffer.read(), "standard input", may_be_empty=True)
    else:
        entries = lists.read_list(path, may_be_empty=True)
    if listing != NOT_LISTED:
        require_verdict(path, entries.verdict, listing == DENY, entries.verdict_cause)
    for warning in entries.warnings:
        warn(warning)
    return [from_code(version, code) for version, codes in entries.codes.items() for code in codes]


def _subjects(options: argparse.Namespace, listing: int) -> list[Subject] | None:
    if options.all:
        if options.prefixes or options.files or options.port or not options.tag:
            raise Error("--all releases every entry of one tag; give --tag TAG, and no prefix or port")
        return None
    if not (options.prefixes or options.files or options.port):
        if re.fullmatch(r"\d+(:\d+)?(/(tcp|udp))?", options.name):
            raise Error("this is for addresses; for a port, run `alfwrapper protect --machine --add --port PORT RULES`")
        raise Error("give a filter's name, such as machine, and then a prefix, --from FILE, or for XDP a --port")
    text = " ".join(options.prefixes)
    try:
        prefixes = parse_prefixes(text, warn) if options.prefixes else []
    except ValueError as error:
        raise Error(f"{text[:200]}: {error}") from None
    listed = [prefix for path in options.files for prefix in _listed(path, listing)]
    return [*prefixes, *listed, *(slot for slots in options.port for slot in slots)]


def execute(options: argparse.Namespace, listing: int) -> None:
    how = {"tag": options.tag or "", "keep": options.keep, "only_timed_denies": options.timed_deny}
    outcome = entries.change_entries(
        options.name, _subjects(options, listing), listing, options.time, **how, kill=options.kill, force=options.force
    )
    for warning in outcome.warnings:
        warn(warning)
    if outcome.connections_ended is not None:
        print(f"connections ended: {outcome.connections_ended}")
