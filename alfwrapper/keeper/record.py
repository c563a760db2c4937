"""Which process is a filter's keeper."""

from __future__ import annotations

import struct

from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter

_RECORD = struct.Struct("=QQ")
RETIRED = _RECORD.pack(0, 1)


def _birth(pid: int) -> int | None:
    """A process's start time, which tells it from a later one with its number."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])


def write(loaded: KernelFilter, pid: int) -> None:
    loaded["keeper"].put(layouts.FIRST, _RECORD.pack(pid, _birth(pid) or 0))


def pid(loaded: KernelFilter) -> int | None:
    """None when the keeper is dead, or none is needed."""
    number, birth = _RECORD.unpack(loaded["keeper"].get(layouts.FIRST) or b"") if "keeper" in loaded else (0, 0)
    return number if number and _birth(number) == birth else None


def is_missing(loaded: KernelFilter) -> bool:
    return "keeper" in loaded and pid(loaded) is None


def retire(loaded: KernelFilter) -> None:
    """Tell the keeper to end, since its filter is off."""
    if "keeper" in loaded:
        loaded["keeper"].put(layouts.FIRST, RETIRED)
