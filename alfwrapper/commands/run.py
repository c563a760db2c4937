from __future__ import annotations

import argparse
import os
import socket
from typing import NoReturn

from .. import arguments as shared
from ..errors import Error
from ..kernel import privileges, sockets
from ..parsing import listen, values
from ..process import listening
from ..process.launch import Launch
from ..systemd import own_unit
from ..targets import socket_filter
from ..targets.base import Job


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--listen ADDRESS]... [--name NAME] [--user USER] [--inetd] RULES -- PROGRAM [ARG...]"
    add = parser.add_argument
    add("--listen", action="append", type=shared.typed(listen.parse), default=[], metavar="ADDRESS",
        help="4242, 127.0.0.1:4242 or [::]:4242, with udp: in front for UDP. Without it, the sockets in LISTEN_FDS "
        "and on standard input are taken; "
        "with no rules either, they must be filtered already")  # fmt: skip
    shared.add_new_name(parser, "the unit's or the program's")
    add("--user", type=shared.filled, metavar="USER", help="run the program as this user")
    add("--inetd", action="store_true", help="run the program once per connection, on standard input and output")
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help="the program and its arguments")
    shared.add_rules(parser)


def execute(options: argparse.Namespace) -> NoReturn:
    first, *program = options.program or [""]
    if first != "--" or not program:
        raise Error(f"{first + ': ' if first else ''}end the rules with -- and then give the program")
    start(options, program)


def _job(options: argparse.Namespace, program: str) -> Job:
    origin, unit = shared.origin(options), own_unit.name()
    name = options.name or values.as_name(unit.removesuffix(".service") or os.path.basename(program))
    return Job(shared.read(origin), origin, name, bool(options.name), unit)


def _guard(listening_sockets: list[socket.socket]) -> None:
    for sock in listening_sockets:
        if not sockets.is_filtered(sock):
            fix = "add ExecStartPost=+alfwrapper attach --unit %n to the socket unit, or give rules here"
            raise Error(f"{sockets.endpoint(sock)} has no filter, so the program is not started; {fix}")


def _take_over(options: argparse.Namespace, program: str, count: int) -> list[socket.socket]:
    passed = listening.passed([*range(listening.FIRST_FD, listening.FIRST_FD + count), 0])
    listening_sockets = list({sockets.cookie(sock): sock for sock in passed}.values())
    if not listening_sockets:
        raise Error("no IP socket was passed, so the program is not started; give --listen, or start the socket unit")
    _check_inetd(options, all(map(sockets.is_tcp, listening_sockets)) and len(listening_sockets) >= count)
    if not options.flags:
        _guard(listening_sockets)
        return listening_sockets
    from ..targets import adoption

    job = _job(options, program)
    if job.unit:
        from ..systemd import checks

        why = "knocks would go unheard whenever this service stops; put the rule in the socket unit"
        job.policy.refuse(checks.is_late_for_a_service, why)
    for connection in filter(sockets.is_connection, listening_sockets):
        adoption.admit(job.policy, connection)
    if listeners := [sock for sock in listening_sockets if not sockets.is_connection(sock)]:
        adoption.adopt(job, listeners)
    return listening_sockets


def _check_inetd(options: argparse.Namespace, all_tcp: bool) -> None:
    if options.inetd and not all_tcp:
        raise Error("--inetd serves TCP connections only; leave it out, and read the sockets from LISTEN_FDS")


def start(options: argparse.Namespace, program: list[str]) -> NoReturn:
    launch, count = Launch(program, options.user), listening.passed_count()
    if options.listen:
        if count or not all(map(sockets.is_connection, listening.passed([0]))):
            raise Error("sockets were passed too; leave out --listen to filter those")
        _check_inetd(options, all(address.tcp for address in options.listen))
        job = _job(options, program[0])
        listening_sockets, name = socket_filter.listen(job, list(map(listening.endpoint, options.listen))), job.name
        del job  # With --inetd this process stays, and the lists need not.
    else:
        listening_sockets = _take_over(options, program[0], count)
    # A guard has used no capability, so those that the unit gave are the program's.
    launch.drop_privileges(-1 if options.flags else privileges.BPF)
    if options.inetd:
        from ..process import inetd

        if sockets.is_connection(listening_sockets[0]):
            inetd.serve_one(launch, listening_sockets[0])
        inetd.serve(launch, listening_sockets)
    fds = [sock.detach() for sock in listening_sockets]
    if options.listen:
        launch.with_sockets(fds, name)
    launch.execute(count)
