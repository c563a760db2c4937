"""Log=: a process like the keeper, which writes a filter's drops to the journal.

It names the rules of one table, which it could not find again without privilege. So each change starts another.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Sequence
from contextlib import suppress
from socket import socket
from typing import Any

from ...bpf.kernel_filter import KernelFilter, now
from ...errors import Error
from ...kernel import bpf, links, processes
from ...rules.model import Policy
from ...systemd import journal
from .. import metadata
from ..events import Describer, Event, Feed, watch_state
from . import lifetime, process
from .drop_log import DropLog

_ROLES = ("label", "watch", "events", "live", "ports", "sockets")
_REST = 0.05  # Seconds. A flood is read in batches.


class Successor:
    """The next logger. It is running, and waits to take office. If this is dropped before that, the logger ends."""

    def __init__(
        self, policy: Policy, loaded: KernelFilter, table: bpf.Map, cgroup: str, slots: list[int], on: Sequence[socket]
    ) -> None:
        """It lives as long as the cgroup, the sockets `on`, the filter's sockets on these slots, or its XDP program."""
        try:
            journal.connect().close()
        except OSError as error:
            cause = f"the journal cannot be reached at {journal.SOCKET} ({error.strerror})"
            policy.refuse(lambda rule: rule.key == "Log", f"{cause}; start systemd-journald, or remove this rule")
        self._loaded, self._table_id = loaded, table.id
        waiting, self._release = map(bpf.Descriptor, os.pipe())
        orders, descriptors = lifetime.orders(cgroup, slots, loaded.label.cookies, on)
        orders["xdp"] = loaded.programs["xdp"].id if "xdp" in loaded.programs else 0
        orders["sections"] = list(map(policy.logs, policy.parts))
        descriptors.update({role: loaded[role] for role in _ROLES if role in loaded}, table=table, release=waiting)
        self._pid = process.start("logger", orders, descriptors, f"the drop log of {loaded.label.name}")

    def take_office(self, is_first: bool) -> None:
        """The last logger writes what happened until now, and this one the rest."""
        state = watch_state(self._loaded)
        state.logger_since = 0 if is_first else now()
        state.logger_table, state.logger_birth = self._table_id, processes.birth(self._pid)
        state.logger_pid = self._pid
        with suppress(BrokenPipeError):  # `status` reports a logger that has died.
            os.write(self._release.fd, b"\n")


class _Logger:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._service, self._xdp = lifetime.Service(orders), orders["xdp"]
        # The service has taken its own map.
        fds = {role: fd for role, fd in orders["fds"].items() if role in (*_ROLES, "table") and role != "sockets"}
        loaded = KernelFilter(map(bpf.Map, fds.values()), [])
        self._known, self._sections = metadata.read(loaded), orders["sections"]
        self._feed, self._state = Feed(loaded), watch_state(loaded)
        self._log = DropLog(Describer(loaded, loaded.label.name))

    def _is_in_office(self) -> bool:
        return bool(self._state.logger_pid == os.getpid())

    def _is_needed(self) -> bool:
        with suppress(OSError, Error):
            if self._xdp:
                return any(self._xdp in link.xdp for link in links.every())
            return self._service.is_at_work()
        return True

    def _is_wanted(self, event: Event) -> bool:
        if event.reason in ("knock", "granted"):
            return False
        return bool(self._sections[self._known.section_number(None if event.reason == "refused" else event.slot)])

    def run(self) -> None:
        since, check_at, goes_on = self._state.logger_since, 0.0, self._is_in_office()
        poll = select.poll()
        poll.register(self._feed.ring, select.POLLIN)
        while goes_on:
            poll.poll(process.NAP * 1000)
            if time.monotonic() >= check_at:
                check_at, goes_on = time.monotonic() + 2 * process.NAP, self._is_needed()
            events, left_out = self._feed.take()
            if not self._is_in_office():
                events, goes_on = [each for each in events if each.time < self._state.logger_since], False
            self._log.keep_time()
            self._log.left_out += left_out
            for event in events:
                if event.time >= since and self._is_wanted(event):
                    self._log.add(event)
            time.sleep(_REST if events else 0)
        self._log.end_period()


def main() -> int:
    orders = process.begin()
    logger = _Logger(orders)
    process.drop_privileges()
    process.say_ready()
    os.read(orders["fds"]["release"], 1)
    logger.run()
    return 0
