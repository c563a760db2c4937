from __future__ import annotations

import argparse
import os
import socket
from collections.abc import Iterable
from contextlib import closing
from itertools import chain

from ..addresses import prefixes, values
from ..errors import Error, say, warn
from ..knock import client, keys, senders, token
from .arguments import filled, typed


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s HOST PORT (--key FILE | --sequence PORTS | --source-ports PORTS) [--connect]"
    add = parser.add_argument
    add("host", type=filled, metavar="HOST", help="the server's name or address")
    add("port", type=typed(values.port), metavar="PORT", help="the service's port")
    kind = parser.add_mutually_exclusive_group(required=True).add_argument
    kind("--key", type=filled, metavar="FILE", help="send a token signed with this key")
    kind("--sequence", type=typed(values.knocks), metavar="PORTS", help="knock on these ports, like 7000,9000:udp,8000")
    kind("--source-ports", type=typed(values.source_ports), metavar="PORTS", help="knock from these ports")
    then = parser.add_mutually_exclusive_group().add_argument
    then("--connect", action="store_true", help="join the connection to standard input and output")
    then("--udp", action="store_true", help="the service is UDP, where an open port cannot be confirmed")
    add("--admit", action="append", type=typed(prefixes.parse_address), metavar="ADDRESS",
        help="with --key: grant this address, whoever delivers the token; one for each family")  # fmt: skip
    add("--service-port", type=typed(values.port), metavar="PORT",
        help="with --key: the port on the server, when a router forwards PORT to another")  # fmt: skip
    add("--timeout", type=typed(values.duration), default="15s", metavar="TIME", help="how long to keep trying (15s)")
    for version, family in ((4, socket.AF_INET), (6, socket.AF_INET6)):
        add(f"-{version}", dest="family", action="store_const", const=family, default=0, help=f"use IPv{version} only")


def _hint(options: argparse.Namespace) -> str:
    what = "the key and this machine's clock" if options.key else "the ports and their order"
    if options.key and not senders.SENDS_TOKEN_IN_SYN:
        what = f"the key, this machine's clock, and that UDP port {options.port} reaches the server"
    return f"check {what}, or see `alfwrapper watch` there"


def _report(opened: Iterable[client.Opened]) -> None:
    for target, sock in opened:
        sock.close()
        print(f"{target.address[0]} port {target.address[1]} is open", flush=True)


def _warn_of_silence(silent: senders.Target, opened: senders.Target, options: argparse.Namespace) -> None:
    """A program would wait there. From an address that refuses or has no route, it goes on to the next at once."""
    fix = f"connect to {opened.address[0]}"
    if options.admit and all(prefixes.FAMILY[each.version] != silent.family for each in options.admit):
        fix += ", or give --admit once for each address family"
    warn(f"{silent.address[0]} port {options.port} did not open; {fix}")


def execute(options: argparse.Namespace) -> None:
    if not options.key and (options.admit or options.service_port):
        raise Error("--admit and --service-port are part of a token; use them with --key")
    # On Windows, no shell stands between ssh and its ProxyCommand to expand a tilde.
    key = keys.read(os.path.expanduser(options.key)) if options.key else None

    def knock(target: senders.Target, attempt: int) -> None:
        copies = min(attempt + 1, 3)
        if key:
            for admitted in options.admit or [None]:
                signed = token.make(key, options.service_port or options.port, admitted)
                if not options.udp:
                    senders.token_in_syn(target, signed)
                senders.token_in_datagram(target, signed)
        elif options.sequence:
            senders.sequence(target, options.sequence, copies)
        else:
            senders.source_ports(target, options.source_ports, copies, not options.udp)

    targets = client.resolve(options.host, options.port, options.family)
    if options.udp:
        client.knock_blindly(targets, knock)
        say("knocked; UDP gives no answer to confirm it with")
        return
    with closing(client.Opener(targets, knock, options.timeout / 1e9)) as opener:
        first = opener.first(_hint(options))
        if not options.connect:
            _report(chain([first], opener.others()))
            for target in opener.waiting:
                _warn_of_silence(target, first[0], options)
            return
    with first[1] as sock:
        client.relay(sock, options.host)
