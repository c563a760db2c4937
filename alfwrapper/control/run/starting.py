"""Puts the filter where the program's sockets are or will be, and then starts the program."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from typing import NamedTuple, NoReturn

from ...addresses.listen import Listen
from ...bpf import backends
from ...bpf.image import TableImage
from ...bpf.loader import Backend
from ...enforce.stored import last_good
from ...enforce.targets import cgroup, left_behind, marks
from ...enforce.targets.base import Job, Name, Site
from ...enforce.targets.socket_filter import Sockets
from ...errors import Error, say, warn
from ...kernel import listening, privileges, sockets
from ...kernel.leaf import Leaf
from ...rules.table import RULES
from ...systemd import own_unit
from ...systemd.origin import Origin
from ..apply import Caution, apply
from ..guard_and_detach import Guard
from ..new_rules import set_rules
from . import inheritance
from .launch import Launch


class Request(NamedTuple):
    program: list[str]
    origin: Origin
    listen: list[Listen]
    name: str | None = None
    user: str | None = None
    inetd: bool = False
    takes_dry_run: bool = False  # Without rules: a passed socket's filter may be one.


def _left_behind(request: Request) -> set[int]:
    """The cookies of the listeners that the program opened by itself in an earlier run."""
    name = Name.of(request.name, unit := own_unit.name(), request.program[0])
    return {entry.cookie for each in left_behind.of_last_run(unit, "", name.text) for entry in each.listeners}


class _NewSockets(Sockets):
    """They are marked, because the program may store them, or pass them to another `run`."""

    def prepare(self, job: Job, image: TableImage) -> Backend | None:
        mark = marks.Mark(job.policy, image)
        for sock, where in zip(self.sockets, self._addresses):
            mark.put_on(sock, where.slot)
        backend = super().prepare(job, image)
        # A listener that is shut down no longer keeps its address, but a twin that is bound and never listens does.
        streams = [where for where in self._addresses if where.tcp]
        self.twins = [listening.create(where, list(self._addresses)) for where in streams]
        listening.reserve(self.twins, streams)
        return backend

    def finish(self, job: Job) -> None:
        super().finish(job)
        for twin in self.twins:
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)


def _is_shared(sock: socket.socket) -> bool:
    options = (socket.SO_REUSEPORT,) if sockets.is_tcp(sock) else (socket.SO_REUSEPORT, socket.SO_REUSEADDR)
    return any(sock.getsockopt(socket.SOL_SOCKET, option) for option in options)


class _Filtering:
    """The ways to filter a program. It gets a cgroup of its own, with the filter or with a guard on it."""

    def __init__(self, request: Request, slots: set[int] | None) -> None:
        """`slots` are the ports of its listeners. Without them, the filter is for the whole program."""
        self._request, self._unit, self._slots = request, own_unit.name(), slots
        self._leaf: Leaf | None = None
        self.name = Name.of(request.name, self._unit, request.program[0])
        try:  # Before the rules are read, because Leaf forks.
            backends.for_cgroup()
            if slots is None or any(key in RULES and RULES[key].is_outgoing for key, _ in request.origin.flags):
                own_unit.enter_own_scope()
            self._leaf = Leaf()
        except Error as error:
            self._obstacle = str(error)

    def close(self) -> None:
        if self._leaf:
            self._leaf.discard()  # It stays if this process is in it.

    @cached_property
    def job(self) -> Job:
        purpose = f"run {os.path.basename(self._request.program[0])}"
        policy = last_good.read(self._request.origin, self._unit, purpose, self._slots or None)
        if self._unit and policy.filter:
            from ...bpf.own_filter import require_trusted

            require_trusted(policy, self._request.user or "")
        if not self._leaf:
            policy.refuse(lambda rule: rule.is_outgoing, self._obstacle)
        return Job(policy, self._request.origin, self._unit)

    @property
    def _path(self) -> str:
        return self._leaf.path if self._leaf else ""

    def _own_cgroup(self) -> Leaf:
        if not self._leaf:
            raise Error(self._obstacle)
        return self._leaf

    def _cgroup(self, name: Name, slots: set[int] | None = None) -> Site:
        cgroup.require_supported(self.job.policy)
        return cgroup.Cgroup(self._own_cgroup().path, name, slots, self._own_cgroup().enter)

    def _guard(self, on: list[socket.socket], site: Site | None, addresses: Sequence[sockets.Endpoint] = ()) -> Guard:
        """Outgoing rules need it. Otherwise _hold() can stand in for it."""
        is_optional, leaf = not (site and self.job.policy.outgoing), self._own_cgroup
        return Guard(on, lambda: leaf().path, "", site, addresses, lambda: leaf().enter(), is_optional)

    def _hold(self, guard: Guard, held: list[socket.socket], are_passed: bool) -> None:
        """Without a guard, the addresses are kept taken. systemd does that for those that it passes."""
        if guard.is_on or self._request.inetd:
            return
        for sock in filter(_is_shared, held):
            from ...systemd import companion

            if self._unit and os.path.exists(companion.link_for(self._unit)):
                break  # The companion has put the guard on the service's cgroup.
            fix = "give the service its companion, alfwrapper@.service (see alfwrapper.rules(5))"
            warn(f"{sockets.endpoint(sock)} can be shared, so the program could bind it again unfiltered; {fix}")
        if not (are_passed and self._unit):
            from . import holder

            holder.start(held)

    def _refuse_outgoing_beside_udp(self, addresses: Iterable[sockets.Endpoint]) -> None:
        for where in (where for where in addresses if not where.tcp):
            why = f"the program could still send anywhere through {where}; let it create that socket itself"
            self.job.policy.refuse(lambda rule: rule.is_outgoing, why)

    def new_sockets(self) -> list[socket.socket]:
        """They open last, so that no client is kept waiting while the rest is prepared."""
        addresses, policy = [each.endpoint for each in self._request.listen], self.job.policy
        # A UDP socket that was created outside the cgroup could send anywhere.
        if policy.outgoing and not policy.filter and not all(where.tcp for where in addresses):
            set_rules(self.job, [self._cgroup(self.name, {where.slot for where in addresses})], Caution.STARTING)
            created = [listening.create(where, addresses) for where in addresses]
            listening.reserve(created, addresses)
            listening.open_all(created, addresses)
            return created
        self._refuse_outgoing_beside_udp(addresses)
        created = [listening.create(where, addresses) for where in addresses]
        site = _NewSockets(created, self.name, addresses, self._path)
        set_rules(self.job, [site], Caution.STARTING, guard := self._guard(created, site, addresses))
        self._hold(guard, [*site.twins, *(sock for sock in created if not sockets.is_tcp(sock))], are_passed=False)
        for twin in site.twins:
            twin.close()
        return created

    def passed_sockets(self, passed: list[socket.socket]) -> None:
        from ...enforce.targets import adoption
        from ...systemd import checks

        listeners, policy = [sock for sock in passed if not sockets.is_connection(sock)], self.job.policy
        self._refuse_outgoing_beside_udp(map(sockets.endpoint, listeners))
        if self._unit and not self._request.listen:
            why = "knocks would go unheard whenever this service stops; put the rule in the socket unit"
            policy.refuse(checks.is_late_for_a_service, why)
        for connection in filter(sockets.is_connection, passed):
            adoption.admit(policy, connection)
        if listeners:
            site = adoption.OpenSockets(listeners, self.name, self._path)
            set_rules(self.job, [site], Caution.STARTING, guard := self._guard(listeners, site))
            self._hold(guard, listeners, are_passed=True)
        elif policy.outgoing:
            set_rules(self.job, [self._cgroup(Name(self.name.text), set())], Caution.STARTING)
        else:
            last_good.remember(policy, self._unit)

    def filtered_sockets(self, passed: list[socket.socket]) -> None:
        """Without rules of its own, it only guards them."""
        from ...enforce.targets import adoption

        for sock in (sock for sock in passed if not sockets.is_filtered(sock)):
            fix = "add ExecStartPost=+alfwrapper attach --unit %n to the socket unit, or give rules here"
            raise Error(f"{sockets.endpoint(sock)} has no filter, so the program is not started; {fix}")
        for sock in () if self._request.takes_dry_run else adoption.dry_runs(passed):
            fix = "remove DryRun= and restart the socket, or write `alfwrapper run --dry-run --` if that is meant"
            raise Error(f"{sockets.endpoint(sock)} has only a dry run, so the program is not started; {fix}")
        if listeners := [sock for sock in passed if not sockets.is_connection(sock)]:
            guard = self._guard(listeners, None)
            apply(lambda: [guard], Caution.STARTING)
            self._hold(guard, listeners, are_passed=True)

    def whole_program(self, stored: list[socket.socket]) -> None:
        """`stored` are listeners from its last run. Those that no filter on that run's cgroup covers need their own."""
        covered = _left_behind(self._request) if stored else set()
        stored = [sock for sock in stored if sockets.cookie(sock) not in covered or sockets.is_locked(sock)]
        self._refuse_outgoing_beside_udp(map(sockets.endpoint, stored))
        name = Name(f"{self.name.text[:56]}-stored")
        sites = [self._cgroup(self.name)]
        if stored:
            from ...enforce.targets import adoption

            sites.append(adoption.OpenSockets(stored, name, self._path))
        set_rules(self.job, sites, Caution.STARTING)
        if stored:
            say(f"the listeners from the descriptor store have a filter of their own, {name.text}")

    def reset_unadmitted(self, stored: list[socket.socket], listeners: list[socket.socket]) -> None:
        """A stored connection from before its listener had a filter stays only if the rules admit its peer."""
        served = {sockets.endpoint(sock).slot for sock in listeners} if stored else set()
        for sock in stored:
            if sockets.is_connection(sock) and sockets.endpoint(sock).slot in served and not sockets.is_filtered(sock):
                from ...enforce.targets import adoption

                try:
                    if not self._request.origin.flags:
                        raise Error("it is older than the filter")
                    adoption.admit(self.job.policy, sock)
                except Error as error:
                    sockets.disconnect(sock)
                    warn(f"a stored connection to {sockets.endpoint(sock)} was reset: {str(error).partition(';')[0]}")


def start(request: Request) -> NoReturn:
    launch, has_rules = Launch(request.program, request.user), bool(request.origin.flags)
    passed = inheritance.read(own_unit.name(), has_listen=bool(request.listen))
    served = passed.served
    opens_sockets = bool(request.listen) and not passed.has_stored(request.listen)
    takes_sockets = bool(served)
    if has_rules and not request.listen and served and not passed.is_from_socket_unit:
        # A program may store a listener under any name.
        takes_sockets = not (passed.is_all_stored or set(map(sockets.cookie, served)) <= _left_behind(request))
    if opens_sockets and passed.listeners:
        raise Error("sockets were passed too; leave out --listen to filter those")
    if not (opens_sockets or takes_sockets) and (request.inetd or not has_rules):
        raise Error("no IP socket was passed, so the program is not started; give --listen, or start the socket unit")
    if request.inetd and not (all(each.tcp for each in request.listen) if opens_sockets else passed.is_all_tcp):
        raise Error("--inetd serves TCP connections only; leave it out, and read the sockets from LISTEN_FDS")

    addresses = [each.endpoint for each in request.listen] or map(sockets.endpoint, passed.listeners)
    slots = {where.slot for where in addresses} if opens_sockets or takes_sockets else None
    with closing(_Filtering(request, slots)) as filtering:
        if opens_sockets:
            served = filtering.new_sockets()
        elif not takes_sockets:
            filtering.whole_program(served)
        elif has_rules:
            filtering.passed_sockets(served)
        else:
            filtering.filtered_sockets(served)
        filtering.reset_unadmitted(passed.stored, served)

    # Without rules it has used no capability, so those that the unit gave are the program's.
    launch.drop_privileges(-1 if has_rules else privileges.BPF)
    if request.inetd:
        from . import inetd

        if sockets.is_connection(served[0]):
            inetd.serve_one(launch, served[0])
        inetd.serve(launch, served)
    fds = [sock.detach() for sock in served]
    if opens_sockets:
        launch.with_sockets([*fds, *passed.fds], [filtering.name.text] * len(fds) + passed.names)
    launch.execute(len(passed.fds))
