"""Whether a keeper's filter is still at work, and which listeners its service has."""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

from ...addresses.ports import UDP, Ports
from ...bpf import membership
from ...bpf.opened import Opened
from ...kernel import cgroups, diag, sockets
from ...kernel.bpf import Descriptor, Map
from .token_ports import TokenPorts

_GRACE = 60  # Seconds for which a listener that cannot be watched may be missing.
_REST_PER_WORK = 200  # The keeper spends at most this fraction of its time on listing sockets.
_MAX_REST = 3  # Less than a new keeper waits for the token port.


def _watch(served: Sequence[socket.socket]) -> Descriptor:
    """An epoll instance lists a socket until its last holder closes it, and does not keep it open."""
    with select.epoll() as epoll:
        for sock in served:
            epoll.register(sock, select.EPOLLONESHOT)
        return Descriptor(os.dup(epoll.fileno()))


def orders(
    cgroup: str, slots: Iterable[int], cookies: list[int], on: Sequence[socket.socket]
) -> tuple[dict[str, Any], dict[str, Descriptor]]:
    """For a Service, with the descriptors that go with them. `on` are the sockets to watch."""
    place = {"path": cgroup, "id": os.stat(cgroup).st_ino} if cgroup else None
    watched = list(map(sockets.cookie, on))
    found = {"cgroup": place, "slots": sorted(set(slots)), "cookies": cookies, "watched": watched, "token_ports": []}
    return found, {"epoll": _watch(on)} if on else {}


class Service:
    """While the watched sockets are all open, listening or not, there is nothing to look up.

    Otherwise it lists the service's listeners: for a cgroup, for sockets that joined the filter later,
    and in a keeper that `reload` started, which never had the sockets.
    """

    def __init__(self, orders: dict[str, Any]) -> None:
        fds = orders["fds"]
        self._cgroup, self._watched = orders["cgroup"], set(orders["watched"])
        self._cookies, self._slots = set(orders["cookies"]), set(orders["slots"])
        self._members = Map(fds["sockets"]) if "sockets" in fds else None
        self._openings = {role: Map(fds[role]) for role in ("openings", "open_slots") if role in fds}
        self._epoll_info = os.open(f"/proc/self/fdinfo/{fds['epoll']}", os.O_RDONLY) if "epoll" in fds else None
        ports = Ports(tuple(map(tuple, orders["token_ports"])))
        self.token_ports = TokenPorts(fds, ports) if "tokens" in fds else None
        self.may_bind_low_ports = bool(self._cgroup or not self._watched) and ports.overlaps(Ports.parse("1-1023"))
        self._listed: list[diag.Entry] = []
        self._last_seen, self._list_at = time.monotonic(), 0.0

    def _open_count(self) -> int:
        if self._epoll_info is None:
            return 0
        with open(self._epoll_info, "rb", closefd=False) as file:
            file.seek(0)
            return file.read().count(b"\ntfd:")

    def _dump(self, ids: set[int]) -> list[diag.Entry]:
        found = diag.listeners(cgroups=ids) if ids else []
        for slot in self._slots:
            protocol = socket.IPPROTO_TCP if slot < UDP else socket.IPPROTO_UDP
            found += (each for each in diag.listeners((protocol,), slot % UDP) if each.cookie in self._cookies)
        return found

    def _list(self, ids: set[int]) -> None:
        if time.monotonic() < self._list_at:
            return
        started, listed = time.process_time(), self._dump(ids)
        if {each.cookie for each in self._listed} - {each.cookie for each in listed}:
            listed += self._dump(ids)  # A dump can skip a socket while others come and go.
        self._listed = listed
        self._list_at = time.monotonic() + min((time.process_time() - started) * _REST_PER_WORK, _MAX_REST)
        if self._openings:  # A listener that has a filter of its own may have a keeper of its own.
            opened = Opened.read(self._openings)
            listed = [each for each in listed if not (each.endpoint.tcp and opened.by(each))]
        if self.token_ports:
            self.token_ports.follow(listed)

    def is_at_work(self) -> bool:
        open_count = self._open_count()
        if open_count and open_count == len(self._watched):
            return True
        if self._members:
            members = membership.read(self._members)
            self._cookies.update(members)
            self._slots.update(members.values())
        if self._cgroup and cgroups.exists(self._cgroup["path"], self._cgroup["id"]):
            if self.token_ports:
                self._list(cgroups.ids(self._cgroup["path"]))
            return True
        if not open_count and self._cookies <= self._watched:
            return False
        self._list(set())
        if open_count or self._listed:
            self._last_seen = time.monotonic()
        return time.monotonic() < self._last_seen + _GRACE
