"""The filter of a replay. It is the real one, except that its clocks show the time of the capture."""

from __future__ import annotations

import os
import socket
import struct

from ...addresses.values import SECOND
from ...bpf import layouts, rewriting
from ...bpf.loader import Loader
from ...bpf.own_filter import OwnFilter
from ...enforce import metadata
from ...enforce.keeper import interfaces
from ...enforce.targets.socket_filter import attach_and_lock
from ...kernel import bpf
from ...rules.model import Policy
from ...systemd.origin import Origin
from .network import IFINDEX

_UPTIME = 86400 * SECOND  # At the first packet. It is long, so that no token is older than the filter.


class _ClockedLoader(Loader):
    def __init__(self, own: OwnFilter | None) -> None:
        super().__init__(os.geteuid(), own=own)
        self.clocks = bpf.Map.create("replay_clocks", bpf.Shape(bpf.ARRAY, 4, 16, 1))

    def finished(self, code: bytes) -> bytes:
        return rewriting.with_clocks(code, self.clocks.fd)


class _InterfaceNumbers(dict[str, int]):
    """For `struct interface` in Set=. The replay has one interface, and other names get numbers that none has."""

    def __missing__(self, name: str) -> int:
        if not self:
            raise ValueError("a capture does not say where its packets arrived; give --via INTERFACE")
        return self.setdefault(name, IFINDEX + len(self))


class ClockedFilter:
    def __init__(self, policy: Policy, origin: Origin, variants: list[str], via: str | None) -> None:
        numbers = _InterfaceNumbers({via: IFINDEX} if via else {})
        self._loader = _ClockedLoader(OwnFilter(policy, variants, numbers.__getitem__) if policy.filter else None)
        image = metadata.image(policy, origin, "")
        self._loaded = self._loader.create("replay", policy.kinds, variants, (), image.pages)
        image.write(self._loaded["table"])
        if "links" in self._loaded:
            interfaces.copy_all(self._loaded.maps)
        if "keys" in policy.kinds:
            self._loaded.programs["tokens"] = self._loader.program(self._loaded, "tokens")
        self._watcher = None
        if "sequence" in policy.kinds:
            self._watcher = self._loader.program(self._loaded, "sequence").watch_lookups()
        self._counts = {reason: self._counter(reason) for reason in layouts.REASONS}
        self._start: int | None = None
        self._latest = 0

    def attach(self, sock: socket.socket, variant: str) -> None:
        attach_and_lock(self._loaded, sock, variant)

    def set_time(self, time: int) -> None:
        """A capture's packets may be out of order, but the time since boot never runs backwards."""
        time = min(max(time, 0), 2**63)
        self._start = time if self._start is None else self._start
        self._latest = max(self._latest, time)
        self._loader.clocks.put(layouts.FIRST, struct.pack("=QQ", _UPTIME + self._latest - self._start, time))

    def _counter(self, reason: str) -> bytes | None:
        return self._loaded["counters"].get(layouts.REASONS.index(reason).to_bytes(4, "little"))

    def new_reason(self) -> str | None:
        """What was counted since the last call. Each packet is counted once, so the search ends at the first change."""
        # The exception is a knock that completes a sequence on an open port, which the socket's filter also counts.
        found = None
        for reason in ["granted", *self._counts] if self._watcher else list(self._counts):
            if (counter := self._counter(reason)) != self._counts[reason]:
                found = reason
                del self._counts[reason]
                self._counts = {reason: counter, **self._counts}  # The next packet is likely to have it too.
                if reason != "granted" or not self._watcher:
                    break
        return found
