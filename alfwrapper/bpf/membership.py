"""The sockets that joined a filter after it was made, such as that of a new SO_REUSEPORT worker.

A filter's label is frozen, so they are listed in a map of their own. It goes from a socket's cookie to its slot.
"""

from __future__ import annotations

from ..kernel import bpf

SHAPE = bpf.Shape(bpf.HASH, 8, 4, 1024, bpf.NO_PREALLOC)


def read(members: bpf.Map) -> dict[int, int]:
    return {int.from_bytes(key, "little"): int.from_bytes(value, "little") for key, value in members.items().items()}


def add(members: bpf.Map, cookie: int, slot: int) -> None:
    members.put(cookie.to_bytes(8, "little"), slot.to_bytes(4, "little"))


def remove(members: bpf.Map, cookie: int) -> None:
    members.delete(cookie.to_bytes(8, "little"))
