"""Sorts the descriptors that `run` was started with: those to serve, and those back from systemd's descriptor store."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import NamedTuple

from ...addresses.listen import Listen
from ...kernel import listening, sockets

_STORED = "stored"  # systemd's name for a stored descriptor that was given none.


class Inheritance(NamedTuple):
    names: list[str]  # One for each descriptor in LISTEN_FDS.
    served: list[socket.socket]  # Listeners, and the connection that this process was started for.
    stored: list[socket.socket]  # Connections of an earlier run, incoming and outgoing.
    is_all_stored: bool  # Even those in `served` are an earlier run's.

    @property
    def fds(self) -> range:
        return range(listening.FIRST_FD, listening.FIRST_FD + len(self.names))

    @property
    def is_all_tcp(self) -> bool:
        return all(map(sockets.is_tcp, self.served)) and len(self.served) + len(self.stored) >= len(self.fds)

    @property
    def is_from_socket_unit(self) -> bool:
        return any(name.endswith(".socket") for name in self.names)

    def has_stored(self, wanted: list[Listen]) -> bool:
        """Whether the listeners are those of --listen, which the program stored during its last run."""
        if not self.names or self.is_from_socket_unit:
            return False
        present = {(where.slot, where.packed) for where in map(sockets.endpoint, self.listeners)}
        return present == {(each.endpoint.slot, each.endpoint.packed) for each in wanted}

    @property
    def listeners(self) -> list[socket.socket]:
        return [sock for sock in self.served if not sockets.is_connection(sock)]


def _has_peer(sock: socket.socket) -> bool:
    with suppress(OSError):
        return bool(sock.getpeername())
    return False


def read(unit: str, has_listen: bool) -> Inheritance:
    """With Accept=yes, systemd starts an instance of a template, with one connection first and no listener.

    Any other connection in LISTEN_FDS was stored, under whatever name the program chose.
    """
    count, given = listening.passed_count(), os.environ.get("LISTEN_FDNAMES", "").split(":")
    names = given if len(given) == count and all(given) else ["unknown"] * count
    passed = [(place, sock) for place in range(count) for sock in listening.passed([listening.FIRST_FD + place])]
    may_be_accepted = not has_listen and (not unit or "@" in unit) and all(sockets.is_connection(s) for _, s in passed)
    served, stored, is_all_stored = {}, [], True
    for place, sock in passed:
        is_named_stored = names[place] == _STORED
        if sockets.is_connection(sock):
            is_stored = is_named_stored or (sockets.was_connected(sock) and (place > 0 or not may_be_accepted))
        else:  # A socket unit's UDP socket has a peer only if the program gave it one, and by then it is locked.
            is_named = is_named_stored or (place > 0 and names is given)
            is_stored = is_named and _has_peer(sock) and not sockets.is_locked(sock)
        if is_stored:
            stored.append(sock)
        else:
            served[sockets.cookie(sock)] = sock
            is_all_stored &= is_named_stored
    for sock in listening.passed([0]):
        served.setdefault(sockets.cookie(sock), sock)
        is_all_stored = False
    return Inheritance(names, list(served.values()), stored, is_all_stored)
