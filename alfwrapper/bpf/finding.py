"""Finds filters in the kernel. Nothing is pinned: a filter is the programs that are bound to one label."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ..errors import Error
from ..kernel import bpf, cgroups, privileges
from . import cgroup_hooks, layouts
from .kernel_filter import KernelFilter, Label, owner_of, role_of
from .stock import ON_CGROUP


def _programs_by_filter(user: int, name: str | None, among: list[int] | None = None) -> dict[int, list[int]]:
    """Program ids by filter id, in the order of owner and name. No descriptor stays open until a filter's turn."""
    orders: dict[int, tuple[int, str] | None] = {}
    programs: dict[int, list[int]] = {}
    for program in bpf.Program.every(among):
        owner = owner_of(program)
        if owner is None or user not in (0, owner):
            continue
        ids = program.map_ids()
        label_id = next((number for number in ids if number in orders), None)
        if label_id is None:
            maps = map(bpf.Map.by_id, reversed(ids))
            if (label := next((each for each in maps if role_of(each) == "label"), None)) is None:
                continue
            label_id, orders[label.id] = label.id, None
            with suppress(ValueError, KeyError, TypeError):  # Not ours, whatever its name.
                orders[label_id] = (owner, str(Label.read(label).name))
        programs.setdefault(label_id, []).append(program.id)
    wanted = [(order, number) for number, order in orders.items() if order and name in (None, order[1])]
    return {number: programs[number] for _, number in sorted(wanted)}


def _opened(programs: list[bpf.Program]) -> KernelFilter | None:
    if not programs:
        return None
    maps = map(bpf.Map.by_id, {number for program in programs for number in program.map_ids()})
    # Whoever holds the descriptor of a cgroup program can attach it to any cgroup, so those stay here.
    loaded = KernelFilter(maps, (each for each in programs if role_of(each) not in ON_CGROUP))
    for _ in range(100):  # A reload may free the table between the two calls.
        with suppress(FileNotFoundError):
            if number := loaded["rules"].get(layouts.FIRST) if "rules" in loaded else None:
                loaded.maps["table"] = bpf.Map.by_id(int.from_bytes(number, "little"))
            break
    return loaded


def _programs_at_work(loaded: KernelFilter) -> list[bpf.Program] | None:
    """A program that is off its cgroup lives on while anyone has it open. None if this process cannot tell."""
    programs = list(loaded.programs.values())
    with suppress(OSError, Error):
        if all(cgroups.exists(each.path, each.id) for each in loaded.attachments):
            for each in loaded.attachments:
                programs += cgroup_hooks.programs_on(each.open(), loaded).values()
            return programs
    return None


def _filters_on(user: int, path: str) -> set[int] | None:
    """The ids of the filters that have a program on a cgroup. This needs no search. None if it cannot be told."""
    with suppress(Error, OSError):
        folder, hooks = cgroups.open_folder(path), {each.hook for each in ON_CGROUP.values()}
        ids = [number for hook in hooks for number in bpf.attached_ids(folder, hook)]
        return set(_programs_by_filter(user, None, ids))
    return None


def every(user: int, name: str | None = None, cgroup: str = "") -> Iterator[KernelFilter]:
    if not privileges.has(privileges.SYS_ADMIN):
        raise Error("finding filters needs CAP_SYS_ADMIN; run this as root")
    wanted = _filters_on(user, cgroup) if cgroup else None
    if wanted == set():
        return
    for number, ids in _programs_by_filter(user, name).items():
        loaded = _opened(list(bpf.Program.every(ids))) if wanted is None or number in wanted else None
        at_work = _programs_at_work(loaded) if loaded else None
        if at_work is not None and {each.id for each in at_work} != set(ids):
            loaded = _opened(at_work)
        if loaded:
            yield loaded


def machine() -> KernelFilter | None:
    """The machine's filter, if this process is under it and may see it. This needs no search."""
    with suppress(Error, OSError):
        own = cgroups.open_folder(cgroups.path_of(os.getpid()), may_be_root=True)
        for program in bpf.Program.every(bpf.attached_ids(own, bpf.INGRESS, with_inherited=True)):
            if owner_of(program) == 0 and (loaded := _opened([program])) and loaded.is_machine:
                return loaded
    return None


def again(user: int, loaded: KernelFilter) -> KernelFilter | None:
    """As a rule this needs no search, which `reload --all` could not afford for each filter."""
    if (at_work := _programs_at_work(loaded)) is not None:
        return _opened(at_work)
    return next((each for each in every(user, loaded.label.name) if each.id == loaded.id), None)
