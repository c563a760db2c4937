"""Copies the names of the network interfaces into a filter's maps, and keeps them current."""

from __future__ import annotations

from collections.abc import Mapping

from ..bpf.image import interface_hash
from ..kernel import links
from ..kernel.bpf import Map

# Where each map's names start in Link.names. The first release's filters have no `altnames`.
ROLES = {"links": 0, "altnames": 1}


def _key(ifindex: int) -> bytes:
    return ifindex.to_bytes(4, "little")


def capacity(maps: Mapping[str, Map]) -> int:
    """How many names of each interface the filter compares."""
    return sum(maps[role].shape.value_size // 8 for role in ROLES if role in maps)


def _hashes(role: str, known: Map, link: links.Link) -> bytes:
    names = link.names[ROLES[role] :][: known.shape.value_size // 8]
    return b"".join(interface_hash(name).to_bytes(8, "little") for name in names).ljust(known.shape.value_size, b"\0")


def copy_all(maps: Mapping[str, Map]) -> None:
    every = list(links.every())
    for role in ROLES.keys() & maps.keys():
        known = maps[role]
        wanted, present = {_key(link.ifindex): _hashes(role, known, link) for link in every}, known.items()
        for key in present.keys() - wanted.keys():
            known.delete(key)
        for key, hashes in wanted.items():
            if present.get(key) != hashes:
                known.put(key, hashes)


class Follower:
    """A change costs the same, however many interfaces there are."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self._maps = {role: Map(fds[role]) for role in ROLES if role in fds}
        self.changes, self._is_current = links.changes(), False

    def catch_up(self) -> None:
        was_current, self._is_current = self._is_current, False  # After an error, the next call copies all.
        changed = links.drain(self.changes)
        if changed is None or not was_current:
            copy_all(self._maps)
        else:
            for ifindex in changed:
                link = links.by_index(ifindex)
                for role, known in self._maps.items():
                    if link:
                        known.put(_key(ifindex), _hashes(role, known, link))
                    else:
                        known.delete(_key(ifindex))
        self._is_current = True
