"""The filters that are at work in this network namespace."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count

from ..bpf import backends
from ..containers.model import PREFIX as CONTAINER
from ..errors import Error
from . import metadata
from .targets.base import RunningFilter, Site, Survey, Target
from .targets.cgroup import CgroupTarget
from .targets.left_behind import LeftBehind
from .targets.machine import MachineTarget
from .targets.socket_filter import SocketTarget
from .targets.xdp import XdpTarget

_TARGETS: tuple[type[Target], ...] = (SocketTarget, CgroupTarget, MachineTarget, LeftBehind, XdpTarget)


class NoSuchFilter(Error):
    pass


def every(name: str | None = None) -> Iterator[RunningFilter]:
    """By owner and name. Each one holds a dozen descriptors, so keep only those that you need.

    Old connections keep a closed socket's program alive, so a filter counts only if a target finds it at work.
    """
    backend, survey = backends.require_for_finding(), Survey()
    for loaded in backend.every(name):
        if targets := [target for kind in _TARGETS for target in kind.find(loaded, survey)]:
            yield RunningFilter(backend, loaded, targets)


def own(name: str | None = None) -> Iterator[RunningFilter]:
    """This user's filters, or none if this process cannot see them."""
    if backends.for_finding():
        yield from (each for each in every(name) if each.is_own)


def _units(running: RunningFilter) -> tuple[str, str]:
    """The unit that a filter is on, and the service or the container whose rules it has, if they are such."""
    with suppress(Error):
        known = metadata.read(running.loaded)
        if known.unit.startswith(CONTAINER):
            return "", known.unit
        return known.unit, next((unit for unit in (known.origin.unit, known.unit) if unit.endswith(".service")), "")
    return "", ""


def of_service(service: str) -> Iterator[RunningFilter]:
    return (each for each in (own() if service.endswith(".service") else ()) if _units(each)[1] == service)


def of_container(target: str) -> Iterator[RunningFilter]:
    return (each for each in own() if _units(each)[1] == target)


def _group(running: RunningFilter) -> tuple[object, ...]:
    """The same for filters that change together: those of a service, and any that are doubled on one cgroup."""
    if service := _units(running)[1]:
        return running.loaded.owner, service
    return running.loaded.owner, running.loaded.id if running.target.is_locked else running.target.cgroup


def groups() -> Iterator[list[RunningFilter]]:
    """All filters, with those together that change together."""
    last = {_group(each): each.loaded.id for each in every()}
    waiting: dict[tuple[object, ...], list[RunningFilter]] = {}
    for each in every():
        waiting.setdefault(key := _group(each), []).append(each)
        if last.get(key) == each.loaded.id:
            yield waiting.pop(key)
    yield from waiting.values()


def _by_owner(name: str) -> list[RunningFilter]:
    """The first filter of a service, or else the one on a container's cgroup."""
    wanted = (name, f"{name}.service", CONTAINER + name) if name else ()
    found = [(owner, each) for each in own() if (owner := _units(each)[1]) in wanted]
    found.sort(key=lambda pair: (1 + pair[1].target.is_locked) * pair[0].startswith(CONTAINER))
    return [each for _, each in found[:1]]


def find(name: str) -> RunningFilter:
    """By its name, or by its unit's. A service goes before a container of the same name, whichever started first."""
    named = [each for each in every(name.rpartition("/")[2]) if each.name == name]
    found = [each for each in named if not _units(each)[1].startswith(CONTAINER)]
    found = found or [each for each in own() if name and _units(each)[0] == name]
    found = found or _by_owner(name) or named
    if len({each.loaded.id if each.target.is_locked else each.cgroup for each in found}) > 1:
        raise Error(f"{name}: {len(found)} filters answer to this name; restart one with a --name of its own")
    if not found:
        names = [each.name for each in every()]
        known = f"there are: {', '.join(names[:20])}" if names else "none is running"
        raise NoSuchFilter(f"{name}: no such filter in this network namespace; {known}")
    return found[-1]


def find_all(name: str) -> list[RunningFilter]:
    """A filter, and after it the others that change with it."""
    first = find(name)
    service = _units(first)[1]
    if first.target.is_locked and not service:
        return [first]
    group, others = _group(first), every(None if service else first.loaded.label.name)
    return [first, *(each for each in others if each.loaded.id != first.loaded.id and _group(each) == group)]


def _is_taken(name: str, site: Site) -> bool:
    if site.listens_later and not site.name.is_chosen and (backend := backends.for_finding()):
        # An earlier socket of the same program may not listen yet either.
        return any(each.owner == os.geteuid() for each in backend.every(name))
    return any(own(name))


def free_name(site: Site) -> str:
    """For a new filter. The caller holds the lock until that filter is at work."""
    wanted, is_chosen = site.name
    if is_chosen and _is_taken(wanted, site):
        raise Error(f"--name {wanted}: a running filter has this name; pick another")
    stem = f"{wanted[:44]}-{site.number}"
    names = chain((wanted, stem), (f"{stem}-{n}" for n in count(2)))
    return wanted if is_chosen else next(name for name in names if not _is_taken(name, site))
