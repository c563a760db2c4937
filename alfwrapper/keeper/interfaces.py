"""Copies the names of the network interfaces into a filter's map, and keeps them current."""

from __future__ import annotations

from ..bpf.image import interface_hash
from ..kernel import links
from ..kernel.bpf import Map


def _key(ifindex: int) -> bytes:
    return ifindex.to_bytes(4, "little")


def capacity(known: Map) -> int:
    """How many names of each interface the filter compares. The first release's filters compare one."""
    return known.shape.value_size // 8


def _hashes(known: Map, link: links.Link) -> bytes:
    hashes = b"".join(interface_hash(name).to_bytes(8, "little") for name in link.names[: capacity(known)])
    return hashes.ljust(known.shape.value_size, b"\0")


def copy_all(known: Map) -> None:
    wanted = {_key(link.ifindex): _hashes(known, link) for link in links.every()}
    present = known.items()
    for key in present.keys() - wanted.keys():
        known.delete(key)
    for key, hashes in wanted.items():
        if present.get(key) != hashes:
            known.put(key, hashes)


class Follower:
    """A change costs the same, however many interfaces there are."""

    def __init__(self, known: Map) -> None:
        self._known, self.changes = known, links.changes()
        self._is_current = False

    def catch_up(self) -> None:
        was_current, self._is_current = self._is_current, False  # After an error, the next call copies all.
        changed = links.drain(self.changes)
        if changed is None or not was_current:
            copy_all(self._known)
        else:
            for ifindex in changed:
                if link := links.by_index(ifindex):
                    self._known.put(_key(ifindex), _hashes(self._known, link))
                else:
                    self._known.delete(_key(ifindex))
        self._is_current = True
