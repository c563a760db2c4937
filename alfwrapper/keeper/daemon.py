"""The keeper: a process with no privilege that does what a filter cannot do alone.

It follows interface names, holds what hears knocks, and writes down spent tokens.
It knows no rule, holds no socket of the service, and ends when those have closed.
"""

from __future__ import annotations

import json
import os
import select
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from ..bpf import layouts
from ..bpf.image import interface_hash
from ..errors import Error
from ..kernel import cgroups, diag, links, privileges
from ..kernel.bpf import Map
from ..kernel.ring import Ring
from ..parsing.ports import Ports
from . import record, spent
from .token_ports import TokenPorts

_NOBODY = 65534
NAP = 0.5


def copy_links(known: Map) -> None:
    wanted = {
        link.ifindex.to_bytes(4, "little"): interface_hash(link.name).to_bytes(8, "little") for link in links.every()
    }
    present = known.items()
    for key in present.keys() - wanted.keys():
        known.delete(key)
    for key, name in wanted.items():
        if present.get(key) != name:
            known.put(key, name)


def tai_ahead_ms() -> int:
    """The filter's only wall clock is TAI, and an NTP daemon may set its offset at any time."""
    return round(time.clock_gettime(time.CLOCK_TAI) - time.time()) * 1000


def _follow_clock(clock: Map) -> None:
    fields = layouts.Clock.from_buffer_copy(clock.get(layouts.FIRST))
    if fields.tai_ahead_ms != tai_ahead_ms():
        fields.tai_ahead_ms = tai_ahead_ms()
        clock.put(layouts.FIRST, bytes(fields))


class _Keeper:
    def __init__(self, fds: dict[str, int]) -> None:
        self._names = Map(fds["links"]) if "links" in fds else None
        self._clock = Map(fds["clock"]) if "clock" in fds else None
        self._ring = Ring(Map(fds["spent"])) if "spent" in fds else None
        self._journal = fds.get("journal", -1)
        self._changes = links.changes() if self._names else None
        self._stale = True

    def wait(self) -> None:
        sources: list[Ring | socket.socket] = [source for source in (self._ring, self._changes) if source]
        poller = select.poll()
        for source in sources:
            poller.register(source, select.POLLIN)
        poller.poll(NAP * 1000)

    def work(self) -> None:
        if self._names and self._changes:
            self._stale |= links.drain(self._changes)
            if self._stale:
                copy_links(self._names)
                self._stale = False
        if self._clock and self._ring:
            _follow_clock(self._clock)
            if records := list(self._ring.read()):
                spent.update(self._journal, records)


class _Service:
    """Whether the filter is still at work, and for a cgroup the ports on which tokens arrive."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._cookies, self._protocols, self._cgroup = set(orders["cookies"]), orders["protocols"], orders["cgroup"]
        self._record, self._token_ports = Map(orders["fds"]["keeper"]), None
        self.capabilities = 0
        if "tokens" in (fds := orders["fds"]):
            ports = Ports(tuple(map(tuple, self._cgroup["ports"])))
            opened = [socket.socket(fileno=fd) for role, fd in fds.items() if role.startswith("socket ")]
            self._token_ports = TokenPorts(fds["tokens"], ports, opened)
            if ports.overlaps(Ports.parse("1-1023")):
                self.capabilities = privileges.NET_BIND_SERVICE

    def is_at_work(self) -> bool:
        if self._record.get(layouts.FIRST) == record.RETIRED:
            return False
        if not (self._cgroup and cgroups.exists(self._cgroup["path"], self._cgroup["id"])):
            return any(entry.cookie in self._cookies for entry in diag.listeners(tuple(self._protocols)))
        if self._token_ports:
            ids = cgroups.ids(self._cgroup["path"])
            self._token_ports.follow(
                [each for each in diag.listeners() if each.cookie in self._cookies or each.cgroup in ids]
            )
        return True


def _drop_privileges(kept: int) -> None:
    if os.geteuid() == 0:
        privileges.keep_capabilities_across_become()
        with suppress(PermissionError):  # A unit may withhold CAP_SETUID. The capabilities still go.
            privileges.become(_NOBODY, _NOBODY, [])
    kept &= privileges.capabilities()[1]
    privileges.set_capabilities(kept, kept, 0)
    privileges.hide_memory()


def main() -> int:
    orders = json.loads(sys.argv[1])
    privileges.hide_memory()
    keeper, service = _Keeper(orders["fds"]), _Service(orders)
    keeper.work()
    _drop_privileges(service.capabilities)
    if orders["cgroup"]:
        service.is_at_work()
    os.write(orders["ready"], b"%d" % os.getpid())
    os.close(orders["ready"])

    is_at_work, check_at = True, 0.0
    while is_at_work:
        keeper.wait()
        with suppress(OSError, Error):  # A full disk must not end the knocking.
            try:
                keeper.work()
            finally:
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + NAP / 2
                    is_at_work = service.is_at_work()
    return 0
