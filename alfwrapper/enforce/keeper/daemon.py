"""The keeper: a process with no privilege that does what a filter cannot do alone.

It follows interface names, holds what hears knocks, writes down spent tokens, and answers for Reject=.
It knows no rule, holds no socket of the service, and ends when those have closed.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from socket import socket

from ...bpf import layouts
from ...errors import Error
from ...kernel import clock, privileges, processes
from ...kernel.bpf import Map, Ring
from . import interfaces, lifetime, machine, process, record, spent
from .process import NAP
from .record import Record
from .rejecting import Rejecter
from .token_ports import TokenPorts

_DAMAGE_IS_REPORTED_FOR = 3600  # Seconds.


def _follow_clock(clock_map: Map) -> None:
    fields = layouts.Clock.from_buffer_copy(clock_map.get(layouts.FIRST))
    if fields.tai_ahead_ms != clock.tai_ahead_ms():
        fields.tai_ahead_ms = clock.tai_ahead_ms()
        clock_map.put(layouts.FIRST, bytes(fields))


class _Keeper:
    def __init__(self, fds: dict[str, int], token_ports: TokenPorts | None) -> None:
        self._record_map = Map(fds["keeper"])
        self._record = Record(os.getpid(), Record.read(self._record_map).trouble, processes.birth(os.getpid()))
        self._journal = spent.Journal(fds["journal"]) if "journal" in fds else None
        self._started, self._journal_trouble = time.monotonic(), record.UNWRITTEN
        self.duties: dict[socket | Ring, Callable[[], None]] = {}  # By what wakes the keeper for them.
        if "bridges" in fds:
            bridges = machine.Follower(fds)
            self.duties[bridges.changes] = bridges.catch_up
        if token_ports and token_ports.claims:
            self.duties[token_ports.claims] = token_ports.give_way
        if "spent" in fds:
            ring = Ring(Map(fds["spent"]))
            self.duties[ring] = partial(self._follow_knocks, ring, Map(fds["clock"]))
        if "links" in fds:
            names = interfaces.Follower(fds)
            self.duties[names.changes] = names.catch_up
        if "rejections" in fds:
            rejecter = Rejecter(fds)
            self.duties[rejecter.ring] = rejecter.work

    def take_office(self) -> None:
        self._record.write(self._record_map)

    def is_in_office(self) -> bool:
        """False once it has been retired, or another keeper has taken its place."""
        return Record.read(self._record_map).pid == self._record.pid

    def _follow_knocks(self, ring: Ring, clock_map: Map) -> None:
        _follow_clock(clock_map)
        tokens = list(ring.read())
        if self._journal and (tokens or self._journal_trouble):
            self._journal_trouble = self._journal.save(tokens)
        trouble = self._journal_trouble
        if time.monotonic() < self._started + _DAMAGE_IS_REPORTED_FOR:
            trouble |= self._record.trouble & record.DAMAGED
        if trouble != self._record.trouble and self.is_in_office():
            self._record = self._record._replace(trouble=trouble)
            self._record.write(self._record_map)

    def work(self) -> None:
        for duty in self.duties.values():
            duty()


def main() -> int:
    orders = process.begin()
    service = lifetime.Service(orders)
    keeper = _Keeper(orders["fds"], service.token_ports)
    privileges.hide_memory()
    keeper.work()
    process.drop_privileges(privileges.NET_BIND_SERVICE if service.may_bind_low_ports else 0)
    service.is_at_work()
    keeper.take_office()
    process.say_ready()

    poller, check_at = select.poll(), 0.0
    for source in keeper.duties:
        poller.register(source, select.POLLIN)
    while True:
        poller.poll(NAP * 1000)
        with suppress(OSError, Error):  # A passing failure, such as a lack of memory, must not end the knocking.
            keeper.work()
        if time.monotonic() >= check_at:
            check_at = time.monotonic() + NAP / 2
            with suppress(OSError, Error):
                if not (keeper.is_in_office() and service.is_at_work()):
                    return 0
