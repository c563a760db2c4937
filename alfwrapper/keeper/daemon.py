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

from ..bpf import layouts
from ..bpf.image import interface_hash
from ..errors import Error
from ..kernel import diag, links, privileges
from ..kernel.bpf import Map
from ..kernel.ring import Ring
from . import spent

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


def main() -> int:
    orders = json.loads(sys.argv[1])
    privileges.hide_memory()
    keeper = _Keeper(orders["fds"])
    keeper.work()
    if os.geteuid() == 0:
        with suppress(PermissionError):  # A unit may withhold CAP_SETUID. The capabilities still go.
            privileges.become(_NOBODY, _NOBODY, [])
    privileges.give_up()
    privileges.hide_memory()
    os.write(orders["ready"], b"%d" % os.getpid())
    os.close(orders["ready"])

    cookies, is_open, check_at = set(orders["cookies"]), True, 0.0
    while is_open:
        keeper.wait()
        with suppress(OSError, Error):  # A full disk must not end the knocking.
            try:
                keeper.work()
            finally:
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + NAP / 2
                    is_open = any(entry.cookie in cookies for entry in diag.listeners(tuple(orders["protocols"])))
    return 0
