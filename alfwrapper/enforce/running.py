"""The filters that are at work in this network namespace."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..bpf import backends
from ..bpf.kernel_filter import KernelFilter
from ..bpf.loader import Backend
from ..errors import Error
from ..kernel import diag, privileges
from . import metadata
from .targets.base import Connection, Survey, Target


def _target_types() -> tuple[type[Target], ...]:
    from .targets.cgroup import CgroupTarget
    from .targets.socket_filter import SocketTarget
    from .targets.xdp import XdpTarget

    return SocketTarget, CgroupTarget, XdpTarget


def _cgroup_ids(loaded: KernelFilter) -> set[tuple[int, int]]:
    return {(loaded.owner, each.id) for each in loaded.attachments if not each.guard}


class RunningFilter(NamedTuple):
    backend: Backend
    loaded: KernelFilter
    targets: list[Target]

    @property
    def is_own(self) -> bool:
        return self.loaded.owner == os.geteuid()

    @property
    def name(self) -> str:
        """Each user has names of their own, so nobody can take another's."""
        if self.is_own:
            return self.loaded.label.name
        return f"{privileges.user_name(self.loaded.owner)}/{self.loaded.label.name}"

    @property
    def target(self) -> Target:
        """The place that the filter was made for."""
        return self.targets[0]

    @property
    def listeners(self) -> list[diag.Entry]:
        return [entry for target in self.targets for entry in target.listeners]

    def affects(self, connection: Connection) -> bool:
        return any(target.affects(connection) for target in self.targets)

    def again(self) -> RunningFilter:
        """The same filter, with the table that is in force now."""
        for other in every(self.backend, self.loaded.label.name):
            # On a cgroup, a reload may have put a new filter in its place.
            if other.loaded.id == self.loaded.id or _cgroup_ids(other.loaded) & _cgroup_ids(self.loaded):
                return other
        raise Error(f"{self.name} has just closed; start it again")


def every(backend: Backend | None = None, name: str | None = None) -> Iterator[RunningFilter]:
    """By owner and name. Each one holds a dozen descriptors, so keep only those that you need.

    Old connections keep a closed socket's program alive, so a filter counts only if a target finds it at work.
    """
    backend, survey = backend or backends.require_for_finding(), Survey()
    for loaded in backend.every(name):
        if targets := [target for kind in _target_types() for target in kind.find(loaded, survey)]:
            yield RunningFilter(backend, loaded, targets)


def own(name: str | None = None) -> Iterator[RunningFilter]:
    """This user's filters, or none if this process cannot see them."""
    if backend := backends.for_finding():
        yield from (each for each in every(backend, name) if each.is_own)


def _units(running: RunningFilter) -> tuple[str, str]:
    """The unit that a filter is on, and the service whose rules it has, if they are a service's."""
    with suppress(Error):
        known = metadata.read(running.loaded)
        return known.unit, next((unit for unit in (known.origin.unit, known.unit) if unit.endswith(".service")), "")
    return "", ""


def find(name: str) -> RunningFilter:
    """By its name, or by its unit's."""
    found = [each for each in every(name=name.rpartition("/")[2]) if each.name == name]
    found = found or [each for each in own() if name and _units(each)[0] == name]
    found = found or [each for each in own() if name and _units(each)[1] in (name, f"{name}.service")][:1]
    if len(found) > 1:
        raise Error(f"{name}: {len(found)} filters answer to this name; restart one with a --name of its own")
    if not found:
        names = [each.name for each in every()]
        known = f"there are: {', '.join(names[:20])}" if names else "none is running"
        raise Error(f"{name}: no such filter in this network namespace; {known}")
    found[0].loaded.require_known_format()
    return found[0]


def find_all(name: str) -> list[RunningFilter]:
    """A filter, and after it the others that enforce the same service's rules: on its cgroup and its socket units."""
    first = find(name)
    if not (service := _units(first)[1]):
        return [first]
    others = (each for each in every() if each.loaded.owner == first.loaded.owner and each.loaded.id != first.loaded.id)
    return [first, *(each for each in others if _units(each)[1] == service)]
