"""Copies the names of the network interfaces into a filter's maps, and keeps them current."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...bpf import layouts
from ...bpf.image import interface_hash
from ...kernel import links
from ...kernel.bpf import Map

# Which of Link.names each map holds.
ROLES = {"links": range(1), "altnames": range(1, 1 + layouts.ALTNAMES)}


def _entries(role: str, known: Map, ifindex: int, link: links.Link | None) -> Iterator[tuple[bytes, bytes | None]]:
    """Each of an interface's keys, with its name's hash, or None if there is no such name."""
    names = link.names if link else ()
    for number in ROLES[role]:
        key = (number << 32 | ifindex).to_bytes(known.shape.key_size, "little")
        yield key, interface_hash(names[number]).to_bytes(8, "little") if number < len(names) else None


def copy_all(maps: Mapping[str, Map]) -> None:
    every = links.every()
    for role in ROLES:
        known, present = maps[role], maps[role].items()
        wanted = {key: name for link in every for key, name in _entries(role, known, link.ifindex, link) if name}
        for key in present.keys() - wanted.keys():
            known.delete(key)
        for key, name in wanted.items():
            if present.get(key) != name:
                known.put(key, name)


class Follower:
    """A change costs the same, however many interfaces there are."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self._maps = {role: Map(fds[role]) for role in ROLES}
        self.changes, self._is_current = links.changes(), False

    def _copy(self, ifindex: int) -> None:
        link = links.by_index(ifindex)
        for role, known in self._maps.items():
            for key, name in _entries(role, known, ifindex, link):
                if name:
                    known.put(key, name)
                else:
                    known.delete(key)

    def catch_up(self) -> None:
        was_current, self._is_current = self._is_current, False  # After an error, the next call copies all.
        changed = links.drain(self.changes)
        if changed is None or not was_current:
            copy_all(self._maps)
        else:
            for ifindex in changed:
                self._copy(ifindex)
        self._is_current = True
