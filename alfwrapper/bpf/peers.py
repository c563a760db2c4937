"""What a cgroup's filter must be told before it can keep track of UDP peers. See filters/stock/peers.h."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any

from . import layouts
from .kernel_filter import KernelFilter, now

_CLOCK_MONOTONIC_COARSE = 6  # It advances once in a jiffy.


def _write(loaded: KernelFilter, field: Any, data: bytes | bytearray) -> None:
    with loaded["peers"].memory() as memory:
        memory[field.offset : field.offset + field.size] = data


def set_clock(loaded: KernelFilter) -> None:
    jiffy = round(time.clock_getres(_CLOCK_MONOTONIC_COARSE) * 1e9)
    _write(loaded, layouts.Peers.jiffy_ns, jiffy.to_bytes(8, "little"))


def mark_older(loaded: KernelFilter, ports: Collection[int]) -> None:
    """On these ports the service may have clients that the filter never saw."""
    bits = bytearray(layouts.Peers.older_ports.size)
    for port in ports:
        bits[port // 8] |= 1 << port % 8
    _write(loaded, layouts.Peers.older_ports, bits)
    _write(loaded, layouts.Peers.attached_ns, now().to_bytes(8, "little"))
