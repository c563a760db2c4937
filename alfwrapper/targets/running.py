"""The filters that are at work in this network namespace."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from ..bpf.kernel_filter import KernelFilter
from ..bpf.loader import Backend
from ..errors import Error
from ..kernel import diag, links, privileges
from ..state import backends, metadata


class RunningFilter(NamedTuple):
    way: Backend
    loaded: KernelFilter
    sockets: list[diag.Entry]
    link: links.Link | None

    @property
    def is_own(self) -> bool:
        return self.loaded.owner == os.geteuid()

    @property
    def name(self) -> str:
        """Each user has names of their own, so nobody can take another's."""
        prefix = "" if self.is_own else f"{privileges.user_name(self.loaded.owner)}/"
        return prefix + self.loaded.label.name

    def again(self) -> RunningFilter:
        """The same filter, with the table that is in force now."""
        for other in every(self.way):
            if other.loaded.id == self.loaded.id:
                return other
        raise Error(f"{self.name} has just closed; start it again")


def every(way: Backend | None = None) -> list[RunningFilter]:
    """Old connections keep a closed socket's program alive, so each program is matched with a listener."""
    way = way or backends.to_find()
    if way is None:
        raise Error(
            f"filters can be seen by root, or through the broker; run this as root, or {backends.ENABLE_BROKER}"
        )
    filters = way.every()
    listening = {entry.cookie: entry for entry in diag.listeners()} if filters else {}
    attached = {number: link for link in links.every() for number in link.xdp} if filters else {}
    found = []
    for loaded in filters:
        held = [listening[cookie] for cookie in loaded.label.cookies if cookie in listening]
        link = attached.get(loaded.programs["xdp"].id) if loaded.is_xdp else None
        if held or link:
            found.append(RunningFilter(way, loaded, held, link))
    return sorted(found, key=lambda each: (each.loaded.owner, each.loaded.label.name))


def _unit(running: RunningFilter) -> str:
    with suppress(Error):
        return metadata.read(running.loaded).unit
    return ""


def find(name: str) -> RunningFilter:
    """By its name, or by its unit's."""
    filters = every()
    found = [each for each in filters if each.name == name]
    found = found or [each for each in filters if each.is_own and name and _unit(each) == name]
    if len(found) > 1:
        raise Error(f"{name}: {len(found)} filters answer to this name; restart one with a --name of its own")
    if not found:
        known = f"there are: {', '.join(each.name for each in filters[:20])}" if filters else "none is running"
        raise Error(f"{name}: no such filter in this network namespace; {known}")
    found[0].loaded.require_known_format()
    return found[0]
