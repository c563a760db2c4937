"""Sockets that were open before alfwrapper came: systemd's, or a running program's."""

from __future__ import annotations

import socket
from collections.abc import Iterator

from ...addresses import prefixes
from ...bpf import backends, membership
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import Backend, variants_for
from ...errors import Error, NeedsRestart
from ...kernel import sockets
from ...rules import verdict
from ...rules.model import Policy
from ...systemd.checks import is_late_for_a_connection
from .. import metadata
from . import marks, queues
from .base import Job, Name, RunningFilter, Survey
from .socket_filter import Sockets, SocketTarget, attach_and_lock, require_attachable


def filters_on(given: list[socket.socket]) -> Iterator[RunningFilter]:
    """This user's filters that were made for any of these sockets, as far as this process can see and read them."""
    survey, cookies = Survey(), set(map(sockets.cookie, given))
    for backend, loaded in backends.own_filters():
        if loaded.is_readable and cookies & set(loaded.label.cookies):
            yield RunningFilter(backend, loaded, SocketTarget.find(loaded, survey))


def dry_runs(given: list[socket.socket]) -> Iterator[socket.socket]:
    """A reload leaves a socket's mark as it was, so the mark counts only where the filter cannot be seen."""
    listeners = [sock for sock in given if not sockets.is_connection(sock)]
    found = filters_on(listeners) if listeners else ()
    known = {cookie: metadata.read(each.loaded) for each in found for cookie in each.loaded.label.cookies}
    for sock in given:
        rules = known.get(sockets.cookie(sock))
        if rules.section(sockets.endpoint(sock).slot).facts.dry_run if rules else marks.says_dry_run(sock):
            yield sock


def _belongs_to(each: RunningFilter, sock: socket.socket, on_any_port: bool) -> bool:
    """Whether an unlocked socket is to join a running filter, so that one `deny` covers them all."""
    if sockets.cookie(sock) in each.loaded.label.cookies:  # An earlier attach was interrupted.
        return True
    if "sockets" not in each.loaded:  # `run --listen` made it, for its own sockets only.
        return False
    if sockets.endpoint(sock) in (entry.endpoint for entry in each.listeners):  # A new SO_REUSEPORT worker.
        return True
    # A keeper's token ports are fixed when it starts.
    return on_any_port and "keys" not in each.loaded.label.kinds and variants_for([sock])[0] in each.loaded.programs


def _join(loaded: KernelFilter, sock: socket.socket) -> None:
    """It is listed first, so that a socket is never locked with a filter that does not list it."""
    if sockets.cookie(sock) not in loaded.label.cookies:
        for cookie in membership.read(loaded["sockets"]).keys() - Survey().listeners.keys():
            membership.remove(loaded["sockets"], cookie)
        membership.add(loaded["sockets"], sockets.cookie(sock), sockets.endpoint(sock).slot)
    attach_and_lock(loaded, sock)


class OpenSockets(Sockets):
    """A lock is permanent, so a locked socket must hold our filter, with these rules or room for them."""

    def __init__(self, given: list[socket.socket], name: Name, cgroup: str = "", unit: str = "") -> None:
        for sock in given:
            if not sockets.is_plain(sock):
                port = sock.getsockname()[1]
                raise Error(f"port {port}: only plain TCP and UDP can be filtered; turn off MPTCP or SCTP")
            if not sockets.in_this_namespace(sock):
                where = sockets.endpoint(sock)
                raise Error(f"{where} is in another network namespace; filter it from there, or from ExecStartPost=")
        super().__init__([sock for sock in given if not sockets.is_locked(sock)], name, (), cgroup, unit)
        self.given, self.listens_later = given, False
        self._joining: dict[socket.socket, KernelFilter] = {}

    def prepare(self, job: Job, image: TableImage) -> Backend | None:
        self._mark = marks.Mark(job.policy, image)
        return super().prepare(job, image)

    def _is_covered_by_these(self, each: RunningFilter) -> bool:
        """Whether all of a filter's sockets are among the given ones, and it is on any of them."""
        cookies = {entry.cookie for entry in each.listeners}
        own = [sock for sock in self.given if sockets.cookie(sock) in cookies]
        return len(own) == len(cookies) and any(map(sockets.option_memory, own))

    def find(self, job: Job) -> list[RunningFilter]:
        self._locked = [sock for sock in self.given if sockets.is_locked(sock)]
        fresh, found = [sock for sock in self.given if sock not in self._locked], []
        if self._locked or any(map(sockets.option_memory, self.given)):
            found = list(filter(self._is_covered_by_these, filters_on(self.given)))
        for each in found:
            if (unit := metadata.read(each.loaded).origin.unit) != job.origin.unit:
                source = f"the rules of {unit}" if unit else "rules from a command line"
                raise Error(f"{each.name} is already filtered by {source}; keep the rules in one place")
            on_any_port = not job.unit and not each.loaded.attachments
            self._joining.update((sock, each.loaded) for sock in fresh if _belongs_to(each, sock, on_any_port))
        for sock in self._locked:
            if not any(sockets.cookie(sock) in each.loaded.label.cookies for each in found):
                self._require_same_rules(job.policy, sock)
        self._choose([sock for sock in fresh if sock not in self._joining])
        if self.sockets != self.given:  # When one of a service's socket units is restarted, the others keep the name.
            self.name = self.name._replace(is_chosen=False)
        return found

    def _require_same_rules(self, policy: Policy, sock: socket.socket) -> None:
        where = sockets.endpoint(sock)
        if not self._mark.is_on(sock) or not sockets.is_filtered(sock):
            raise NeedsRestart(
                f"{where} is locked with other rules; restart its socket unit, or stop the service first"
            )
        if policy.uses(lambda rule: rule.keeper):
            raise Error(f"{where} has lost its keeper; restart its socket unit, or attach from its ExecStartPost=")

    def load(self, job: Job, backend: Backend) -> None:
        assert self.loaded
        if len(self.variants) > 1:  # A lock cannot be taken back, so the second program must not fail after it.
            require_attachable(self.loaded)
        super().load(job, backend)

    def attach(self, job: Job) -> None:
        for sock, loaded in self._joining.items():
            _join(loaded, sock)
        super().attach(job)

    def finish(self, job: Job) -> None:
        """The mark comes last, so a start that dies halfway leaves the queue to the next one."""
        unclear = [sock for sock in self.given if sock not in self._locked or not self._mark.is_on(sock)]
        if unclear:
            sockets.wait_for_packets_in_flight()
        for sock in unclear:
            queues.clear(sock, job.policy, sock in self._locked, self.loaded)
            self._mark.put_on(sock, sockets.endpoint(sock).slot)


def admit(policy: Policy, connection: socket.socket) -> None:
    """A connected socket is past its handshake, so only its peer can be judged."""
    policy = policy.section(sockets.endpoint(connection).slot)
    policy.refuse(is_late_for_a_connection, "a connection is too late for this; attach from the ExecStartPost=")
    try:
        peer = prefixes.parse_address(connection.getpeername()[0])
    except OSError:
        where = sockets.endpoint(connection)
        raise Error(f"{where} is neither listening nor connected; listen before you pass it") from None
    result = verdict.decide(verdict.RuleFacts.of(policy), verdict.configured(policy, peer))
    if not result.passes:
        raise Error(f"{peer} is turned away by {result.why}")
