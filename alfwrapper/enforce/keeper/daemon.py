"""The keeper: a process with no privilege that does what a filter cannot do alone.

It follows interface names, holds what hears knocks, writes down spent tokens, and answers for Reject=.
It knows no rule, holds no socket of the service, and ends when those have closed.
"""

from __future__ import annotations

import json
import os
import select
import sys
import time
from contextlib import suppress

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
        self._token_ports = token_ports
        self._record_map = Map(fds["keeper"])
        self._interfaces = interfaces.Follower(fds) if "links" in fds else None
        self._machine = machine.Follower(fds) if "bridges" in fds else None
        self._clock = Map(fds["clock"]) if "clock" in fds else None
        self._ring = Ring(Map(fds["spent"])) if "spent" in fds else None
        self._journal = spent.Journal(fds["journal"]) if "journal" in fds else None
        self._rejecter = Rejecter(fds) if "rejections" in fds else None
        self._record = Record(os.getpid(), Record.read(self._record_map).trouble, processes.birth(os.getpid()))
        self._started, self._is_saved = time.monotonic(), False
        self._poller = select.poll()
        if self._ring:
            self._poller.register(self._ring, select.POLLIN)
        if self._rejecter:
            self._poller.register(self._rejecter.ring, select.POLLIN)
        if token_ports and token_ports.claims:
            self._poller.register(token_ports.claims, select.POLLIN)
        if self._interfaces:
            self._poller.register(self._interfaces.changes, select.POLLIN)
        if self._machine:
            self._poller.register(self._machine.changes, select.POLLIN)

    def take_office(self) -> None:
        self._record.write(self._record_map)

    def is_in_office(self) -> bool:
        """False once it has been retired, or another keeper has taken its place."""
        return Record.read(self._record_map).pid == self._record.pid

    def wait(self) -> None:
        self._poller.poll(NAP * 1000)

    def _save_tokens(self, ring: Ring) -> None:
        tokens = list(ring.read())
        if self._journal and (tokens or not self._is_saved):
            self._is_saved = self._journal.save(tokens)
        trouble = (
            0 if self._is_saved else record.LATER if self._journal and self._journal.is_later else record.UNWRITTEN
        )
        if time.monotonic() < self._started + _DAMAGE_IS_REPORTED_FOR:
            trouble |= self._record.trouble & record.DAMAGED
        if trouble != self._record.trouble and self.is_in_office():
            self._record = self._record._replace(trouble=trouble)
            self._record.write(self._record_map)

    def work(self) -> None:
        if self._machine:
            self._machine.catch_up()
        if self._token_ports:
            self._token_ports.give_way()
        if self._clock and self._ring:
            _follow_clock(self._clock)
            self._save_tokens(self._ring)
        if self._interfaces:
            self._interfaces.catch_up()
        if self._rejecter:
            self._rejecter.work()


def main() -> int:
    process.leave_parent()
    orders = json.loads(sys.argv[1])
    service = lifetime.Service(orders)
    keeper = _Keeper(orders["fds"], service.token_ports)
    privileges.hide_memory()
    keeper.work()
    process.drop_privileges(privileges.NET_BIND_SERVICE if service.may_bind_low_ports else 0)
    service.is_at_work()
    keeper.take_office()
    process.say_ready()

    check_at = 0.0
    while True:
        keeper.wait()
        with suppress(OSError, Error):  # A passing failure, such as a lack of memory, must not end the knocking.
            keeper.work()
        if time.monotonic() >= check_at:
            check_at = time.monotonic() + NAP / 2
            with suppress(OSError, Error):
                if not (keeper.is_in_office() and service.is_at_work()):
                    return 0
