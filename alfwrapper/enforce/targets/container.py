"""The two sites of a container's rules: its cgroup, and the host's sockets for its published ports."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Callable

from ...bpf import backends
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import Backend, Loader
from ...containers.model import PREFIX
from ...containers.source import Source
from ...errors import Error
from ...kernel import bpf, cgroups, sockets
from .. import metadata
from ..stored import ledger
from . import adoption, cgroup
from .base import Job, Name, RunningFilter
from .socket_filter import Sockets

# A socket is locked with its code, and only a restart of the container gives it another.
_SPARE_KINDS = ("sections", "rate", "flow_rate", "source_ports")
# A knock names the published port, so only the outer filter can accept it. Its grant must hold for the inner one.
_SHARED_MAPS = ("grants", "seen")


def source_of(loaded: KernelFilter) -> Source | None:
    """None unless it is one of root's filters for a container, and can be read."""
    with suppress(Error):
        return None if loaded.owner else metadata.read(loaded).origin.container
    return None


def _readable_filters(path: str) -> list[RunningFilter]:
    if not bpf.attached_ids(cgroups.open_folder(path), bpf.INGRESS):  # This spares most starts the search.
        return []
    return [each for each in cgroup.filters_on(path) if each.loaded.is_readable]


def _is_for_a_container(running: RunningFilter) -> bool:
    return metadata.read(running.loaded).unit.startswith(PREFIX)


def filters_inside(path: str) -> list[RunningFilter]:
    """Whatever the container was called when it got them."""
    return list(filter(_is_for_a_container, _readable_filters(path)))


class Inside(cgroup.Cgroup):
    found: Sequence[RunningFilter] = ()

    def find(self, job: Job) -> list[RunningFilter]:
        self.found = self._replaced(_readable_filters(self.cgroup), _is_for_a_container)
        self.needs_filter = not self.found
        return self.found

    def filter(self) -> KernelFilter | None:
        return self.loaded or next((each.again().loaded for each in self.found), None)


class _SharingLoader(Loader):
    def __init__(self, inner: Callable[[], KernelFilter | None]) -> None:
        super().__init__(os.geteuid())
        self._inner = inner

    def create(
        self, name: str, kinds: list[str], variants: list[str], on: Sequence[socket.socket], pages: int
    ) -> KernelFilter:
        return super().create(name, sorted({*kinds, *_SPARE_KINDS}), variants, on, pages)

    def _add_maps(self, loaded: KernelFilter, variants: list[str]) -> None:
        inner = self._inner()
        loaded.maps.update({role: inner[role] for role in _SHARED_MAPS if inner and role in inner})
        super()._add_maps(loaded, variants)


class Outside(Sockets):
    """Their queues need no clearing: Docker's gate has kept other machines out, and Podman accepts nothing there."""

    def __init__(self, given: list[socket.socket], name: Name, inside: Inside | None) -> None:
        """Without `inside`, the container has no rules, and only a filter that the sockets have already is changed."""
        super().__init__(given, name)
        self._given, self._inside, self.listens_later = given, inside, False

    def prepare(self, job: Job, image: TableImage) -> Backend:
        backends.for_cgroup()  # It refuses a process that lacks the privilege.
        return _SharingLoader(lambda: self._inside.filter() if self._inside else None)

    def load(self, job: Job, backend: Backend) -> None:
        assert self.loaded
        for sibling in self._inside.found[:1] if self._inside else ():
            ledger.inherit(self.loaded, sibling.loaded)
        super().load(job, backend)

    def find(self, job: Job) -> list[RunningFilter]:
        locked = [sock for sock in self._given if sockets.is_locked(sock)]
        found = list(adoption.filters_on(locked)) if locked else []
        ours = {cookie for each in filter(_is_for_a_container, found) for cookie in each.loaded.label.cookies}
        for sock in self._given:
            if not sockets.is_plain(sock) or (sock in locked and sockets.cookie(sock) not in ours):
                raise Error(f"{sockets.endpoint(sock)} has another filter, or uses MPTCP; restart the container")
        self._choose([sock for sock in self._given if self._inside and sock not in locked])
        return found
