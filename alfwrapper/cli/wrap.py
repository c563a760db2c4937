"""The form with no verb: a C filter, one socket, a program."""

from __future__ import annotations

import argparse
from typing import NoReturn

from ..addresses import listen, prefixes, values
from ..control.run.starting import Request, start
from ..errors import Error
from . import arguments as shared


def _address(text: str) -> str:
    prefixes.parse_address(text)
    return text


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--address A] [--port P] [--type TYPE] [--set MAP,KEY,VALUE]... FILTER.c PROGRAM [ARG...]"
    add = parser.add_argument
    add("--address", type=shared.typed(_address), default="::", metavar="A", help="the address to listen on (::)")
    add("--port", type=shared.typed(values.port), default=4242, metavar="P", help="the port (4242)")
    add("--type", choices=("SOCK_STREAM", "SOCK_DGRAM"), default="SOCK_STREAM", metavar="TYPE",
        help="SOCK_STREAM (the default) or SOCK_DGRAM")  # fmt: skip
    add("--user", type=shared.filled, metavar="USER", help="run the program as this user")
    shared.add_rule(parser, "Set")
    add("words", nargs=argparse.REMAINDER, metavar="FILTER.c PROGRAM", help="the filter, the program and its arguments")


def _without_dashes(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def execute(options: argparse.Namespace) -> NoReturn:
    words = _without_dashes(options.words)
    program = _without_dashes(words[1:])
    if not program:
        raise Error("give a C filter and then a program, or a verb; see `alfwrapper --help`")
    if program[0].startswith("-"):
        raise Error(f"{program[0]}: options go before the filter")
    options.flags = [*options.flags, ("Filter", words[0])]
    where = listen.Listen(options.type == "SOCK_STREAM", options.address, options.port)
    start(Request(program, shared.origin(options), [where], user=options.user))
