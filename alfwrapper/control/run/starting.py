"""Puts the filter where the program's sockets are or will be, and then starts the program."""

from __future__ import annotations

import argparse
import os
import socket
from collections.abc import Iterable
from typing import NoReturn

from ...addresses import values
from ...bpf.kernel_filter import KernelFilter
from ...cli import arguments as shared
from ...enforce import metadata
from ...enforce.stored import last_good
from ...enforce.targets import socket_filter
from ...enforce.targets.base import Job
from ...errors import Error, say, warn
from ...kernel import listening, privileges, sockets
from ...rules.model import Policy
from ...rules.table import RULES
from ...systemd import own_unit
from . import inheritance
from .confinement import Confinement
from .launch import Launch


def _job(options: argparse.Namespace, program: str) -> Job:
    origin, unit = shared.origin(options), own_unit.name()
    name = options.name or values.as_name(unit.removesuffix(".service") or os.path.basename(program))
    policy = last_good.read(origin, unit)
    if unit and policy.filter:
        from ...bpf.own_filter import require_trusted

        require_trusted(policy, options.user or "")
    return Job(policy, origin, name, bool(options.name), unit)


def _require_filtered(listening_sockets: list[socket.socket]) -> None:
    for sock in listening_sockets:
        if not sockets.is_filtered(sock):
            fix = "add ExecStartPost=+alfwrapper attach --unit %n to the socket unit, or give rules here"
            raise Error(f"{sockets.endpoint(sock)} has no filter, so the program is not started; {fix}")


def _check_inetd(options: argparse.Namespace, all_tcp: bool) -> None:
    if options.inetd and not all_tcp:
        raise Error("--inetd serves TCP connections only; leave it out, and read the sockets from LISTEN_FDS")


def _listen(options: argparse.Namespace, program: str) -> tuple[list[socket.socket], Job]:
    """New sockets. They open last, so that no client is kept waiting while the rest is prepared."""
    _check_inetd(options, all(address.tcp for address in options.listen))
    addresses = [each.endpoint for each in options.listen]
    with Confinement(required=_has_outgoing_flag(options)) as confinement:
        job = _job(options, program)
        confinement.require(job.policy)
        if job.policy.outgoing and not job.policy.filter and not all(where.tcp for where in addresses):
            # A socket that was created outside the cgroup could send anywhere.
            confinement.filter(job, {where.slot for where in addresses})
            created = [listening.create(where, addresses) for where in addresses]
            with listening.opening(created, addresses):
                last_good.remember(job.policy, job.unit)
            return created, job
        _refuse_outgoing_beside_udp(job, addresses)
        created = [listening.create(where, addresses) for where in addresses]

        def finish(filters: list[KernelFilter]) -> None:
            confinement.guard(created, filters, bool(job.policy.outgoing), addresses)
            last_good.remember(job.policy, job.unit)

        image = metadata.image(job.policy, job.origin, job.unit)
        socket_filter.attach(job, socket_filter.Sockets(created, image, addresses, confinement.path, finish))
    return created, job


def _has_outgoing_flag(options: argparse.Namespace) -> bool:
    return any(key in RULES and RULES[key].is_outgoing for key, _ in options.flags)


def _refuse_outgoing_beside_udp(job: Job, addresses: Iterable[sockets.Endpoint]) -> None:
    for where in (where for where in addresses if not where.tcp):
        why = f"the program could still send anywhere through {where}; let it create that socket itself"
        job.policy.refuse(lambda rule: rule.is_outgoing, why)


def _take_over(options: argparse.Namespace, program: str, passed: list[socket.socket]) -> Policy | None:
    listeners = [sock for sock in passed if not sockets.is_connection(sock)]
    if not options.flags:
        _require_filtered(passed)
        if listeners:
            with Confinement(required=False) as confinement:
                confinement.guard(listeners, [])
        return None
    from ...enforce.targets import adoption
    from ...systemd import checks

    with Confinement(required=_has_outgoing_flag(options)) as confinement:
        job = _job(options, program)
        confinement.require(job.policy)
        _refuse_outgoing_beside_udp(job, map(sockets.endpoint, listeners))
        if job.unit and not options.listen:
            why = "knocks would go unheard whenever this service stops; put the rule in the socket unit"
            job.policy.refuse(checks.is_late_for_a_service, why)
        for connection in filter(sockets.is_connection, passed):
            adoption.admit(job.policy, connection)
        if listeners:
            filters = adoption.adopt(job, listeners, confinement.path)
            confinement.guard(listeners, filters, required=bool(job.policy.outgoing))
        elif job.policy.outgoing:
            confinement.filter(job._replace(name_is_chosen=False), set())
    last_good.remember(job.policy, job.unit)
    return job.policy


def _whole_program(options: argparse.Namespace, program: str, stored: list[socket.socket]) -> Policy:
    """`stored` are listeners from its last run. They belong to that run's cgroup, so they need a socket filter."""
    if not options.flags or options.inetd:
        raise Error("no IP socket was passed, so the program is not started; give --listen, or start the socket unit")
    with Confinement(required=True) as confinement:
        job = _job(options, program)
        if stored:
            from ...enforce.targets import adoption

            _refuse_outgoing_beside_udp(job, map(sockets.endpoint, stored))
            name = f"{job.name[:56]}-stored"
            adoption.adopt(job._replace(name=name, name_is_chosen=False), stored, confinement.path)
            say(f"the listeners from the descriptor store have a filter of their own, {name}")
        confinement.filter(job)
    last_good.remember(job.policy, job.unit)
    return job.policy


def _reset_unadmitted(policy: Policy | None, stored: list[socket.socket], listeners: list[socket.socket]) -> None:
    """A stored connection that a listener accepted before it had its filter stays only if the rules admit its peer."""
    from ...enforce.targets import adoption

    served = {sockets.endpoint(sock).slot for sock in listeners}
    for sock in stored:
        if sockets.is_connection(sock) and sockets.endpoint(sock).slot in served and not sockets.is_filtered(sock):
            try:
                if not policy:
                    raise Error("it is older than the filter")
                adoption.admit(policy, sock)
            except Error as error:
                sockets.disconnect(sock)
                warn(f"a stored connection to {sockets.endpoint(sock)} was reset: {str(error).partition(';')[0]}")


def _were_stored(options: argparse.Namespace, passed: inheritance.Inheritance) -> bool:
    """Whether the passed listeners are those of --listen, which the program stored during its last run."""
    if not passed.names or any(name.endswith(".socket") for name in passed.names):
        return False
    wanted = {(where.slot, where.packed) for where in (each.endpoint for each in options.listen)}
    return wanted == {(where.slot, where.packed) for where in map(sockets.endpoint, passed.listeners)}


def start(options: argparse.Namespace, program: list[str]) -> NoReturn:
    launch = Launch(program, options.user)
    passed = inheritance.read(own_unit.name(), has_listen=bool(options.listen))
    served, names = passed.served, []
    if options.listen and not _were_stored(options, passed):
        if passed.listeners:
            raise Error("sockets were passed too; leave out --listen to filter those")
        served, job = _listen(options, program[0])
        policy: Policy | None = job.policy
        names = [job.name] * len(served) + passed.names
    elif served and not (passed.is_all_stored and options.flags and not options.listen):
        _check_inetd(options, all(map(sockets.is_tcp, served)) and len(served) + len(passed.stored) >= len(passed.fds))
        policy = _take_over(options, program[0], served)
    else:
        policy = _whole_program(options, program[0], served)
    if passed.stored:
        _reset_unadmitted(policy, passed.stored, served)
    # Without rules it has used no capability, so those that the unit gave are the program's.
    launch.drop_privileges(-1 if options.flags else privileges.BPF)
    if options.inetd:
        from . import inetd

        if sockets.is_connection(served[0]):
            inetd.serve_one(launch, served[0])
        inetd.serve(launch, served)
    fds = [sock.detach() for sock in served]
    if names:
        launch.with_sockets([*fds, *passed.fds], names)
    launch.execute(len(passed.fds))
