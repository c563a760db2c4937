"""What the keeper does for the machine's filter: it follows local bridges, and the closing of the kernel's sockets."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator, Mapping

from ...addresses.values import SECOND
from ...bpf import layouts
from ...bpf.kernel_filter import now
from ...kernel import diag, links
from ...kernel.bpf import Map

_LEASE = 20 * SECOND  # Without a keeper, nobody would notice that a bridge has gained a physical port.
_REST = 2  # Seconds.
_BLOCK = 1024


def local_bridges(known: list[links.Link]) -> set[int]:
    """Those whose ports all lead to virtual machines or containers."""
    guests = {each.ifindex for each in known if each.kind == "tun" or (each.kind == "veth" and each.leads_elsewhere)}
    bridges = {each.ifindex for each in known if each.kind == "bridge"}
    with_guests = {each.master for each in known if each.ifindex in guests}
    # libvirt used to give each bridge a dummy port.
    with_others = {each.master for each in known if each.ifindex not in guests and each.kind != "dummy"}
    return (bridges & with_guests) - with_others


class TunnelPorts:
    """See filters/stock/tunnels.h. The kernel writes `bound`, and the keeper `gone`, so neither can undo the other."""

    def __init__(self, tunnels: Map) -> None:
        words = memoryview(tunnels.memory()).cast("I")
        self._bound, self._gone = words[: layouts.Tunnels.gone.offset // 4], words[layouts.Tunnels.gone.offset // 4 :]

    @staticmethod
    def _place(entry: diag.Entry) -> int:
        return 2 * entry.port + (entry.family == socket.AF_INET6)

    def add(self, entry: diag.Entry) -> None:
        self._bound[self._place(entry)] = entry.cookie & 0xFFFFFFFF

    def has(self, entry: diag.Entry) -> bool:
        return not entry.endpoint.tcp and self._bound[self._place(entry)] == entry.cookie & 0xFFFFFFFF

    def _open_places(self) -> Iterator[int]:
        for start in range(0, len(self._bound), _BLOCK):
            if self._bound[start : start + _BLOCK].tobytes() != self._gone[start : start + _BLOCK].tobytes():
                yield from (at for at in range(start, start + _BLOCK) if self._bound[at] != self._gone[at])

    def forget_closed(self) -> None:
        for place in self._open_places():
            cookie = self._bound[place]
            if all(each.cookie & 0xFFFFFFFF != cookie for each in diag.listeners((socket.IPPROTO_UDP,), place // 2)):
                self._gone[place] = cookie


class Follower:
    def __init__(self, fds: Mapping[str, int]) -> None:
        self._map, self._tunnels = Map(fds["bridges"]), TunnelPorts(Map(fds["tunnels"]))
        self.changes = links.changes()
        self._bridges: set[int] | None = None
        self._renew_at = 0.0

    def catch_up(self) -> None:
        if links.drain(self.changes) != set() or self._bridges is None:
            self._bridges = None  # After an error, the next call looks again.
            self._bridges, self._renew_at = local_bridges(links.every()), 0
        if time.monotonic() >= self._renew_at:
            keys = {each.to_bytes(4, "little") for each in self._bridges}
            for key in self._map.items().keys() - keys:
                self._map.delete(key)
            for key in keys:
                self._map.put(key, (now() + _LEASE).to_bytes(8, "little"))
            self._tunnels.forget_closed()
            self._renew_at = time.monotonic() + _REST
