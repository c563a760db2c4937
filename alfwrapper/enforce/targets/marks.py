"""A number on a filtered socket, for a process that may not look at programs: which rules, and whether a dry run."""

from __future__ import annotations

import socket

from ...bpf.image import TableImage
from ...kernel import sockets
from ...rules.model import Policy

_ENFORCED, _DRY_RUN = 1 << 30, 1 << 29  # A mark's highest bit. Release 0.2.0 gave a dry run the first one too.


class Mark:
    def __init__(self, policy: Policy, image: TableImage) -> None:
        self._policy, self._digest = policy, int.from_bytes(image.digest()[:4], "big")
        if policy.filter:
            from ...bpf.own_filter import digest

            self._digest ^= int(digest(policy), 16)

    def put_on(self, sock: socket.socket, slot: int) -> None:
        kind = _DRY_RUN if self._policy.section(slot).dry_run else _ENFORCED
        sockets.set_mark(sock, kind | self._digest % kind)

    def is_on(self, sock: socket.socket) -> bool:
        return sockets.mark(sock) in (kind | self._digest % kind for kind in (_ENFORCED, _DRY_RUN))


def says_dry_run(sock: socket.socket) -> bool:
    """A connection has its listener's mark."""
    return _DRY_RUN <= sockets.mark(sock) < _ENFORCED
