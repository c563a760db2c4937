"""What is wrong with a running filter, as `status` and `audit` say it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from ..control import staleness
from ..control.protect.target_names import CONTAINER
from ..enforce.keeper import record
from ..enforce.metadata import Metadata
from ..enforce.stored import kept
from ..enforce.targets import machine
from ..enforce.targets.base import RunningFilter
from ..kernel import diag
from ..rules.files import stamp_of
from .inventory import DRY_RUN, FILTERED, OPEN, Coverage, Inventory, is_service_manager, process_name


def _of_machine(running: RunningFilter) -> Iterator[str]:
    if not machine.watches_tunnels():
        yield f"{machine.PIN} is gone, so the ports of tunnels in the kernel are open; run `alfwrapper reload machine`"
    if not machine.knows_its_namespace(running.loaded):
        yield "it cannot tell network namespaces apart on this kernel, and closes all; protect each service instead"


class Checker:
    """One serves all the filters of a command, so that what they share is looked at once."""

    def __init__(self) -> None:
        self.inventory = Inventory()
        self._stamp = cache(stamp_of)
        self._uncovered = cache(self._find_uncovered)

    def _find_uncovered(self, pid: int) -> list[diag.Entry]:
        return [entry for entry in self.inventory.held_by(pid) if self.inventory.coverage(entry) == Coverage(OPEN)]

    def _processes(self, running: RunningFilter) -> set[int]:
        pids = {pid for entry in running.listeners for pid in self.inventory.pids(entry.inode)}
        pids.update(pid for target in running.targets for pid in self.inventory.processes_in(target.cgroup))
        return {pid for pid in pids if not is_service_manager(pid)}

    def _attach(self, entry: diag.Entry, unit: str = "") -> str:
        """`unit` is the one whose rules the socket's program has."""
        if unit.endswith(".service") and any(map(is_service_manager, self.inventory.pids(entry.inode))):
            return f"run `alfwrapper attach --unit {unit}`"
        pid = self.inventory.holder(entry.inode) or "PID"
        return f"close it, or run `alfwrapper attach --pid {pid} --port {entry.port}` with rules for it"

    def _unfiltered_sockets(self, running: RunningFilter, known: Metadata) -> Iterator[str]:
        inventory = self.inventory
        seen = {entry.cookie for entry in inventory.judged(running)}

        def new(entries: list[diag.Entry]) -> list[diag.Entry]:
            found = [entry for entry in entries if entry.cookie not in seen]
            seen.update(entry.cookie for entry in found)
            return found

        for entry in new(inventory.missed(running)):
            if inventory.coverage(entry).state not in (FILTERED, DRY_RUN):
                yield f"{entry.endpoint} has no filter, because `attach` did not finish; run it again"
        filtered = [entry for entry in running.listeners if known.section(entry.slot).filters_incoming]
        for entry in new([other for own in filtered for other in inventory.sharing(own)]):
            if inventory.coverage(entry).state not in (FILTERED, DRY_RUN):
                yield f"another socket shares {entry.endpoint}, and has no filter; {self._attach(entry)}"
        is_whole = running.target.covers_future_ports
        for pid in sorted(self._processes(running)):
            if all(entry.cookie in seen for entry in inventory.held_by(pid)):
                continue  # The usual case, which needs no look at the other filters.
            for entry in new(self._uncovered(pid)):
                # A whole service's rules may leave a port open, wherever its socket was created.
                if not is_whole or known.section(entry.slot).filters_incoming:
                    cause = "was created outside the cgroup, and has no filter" if is_whole else "has no filter"
                    fix = self._attach(entry, known.origin.unit)
                    yield f"{process_name(pid)} also listens on {entry.endpoint}, which {cause}; {fix}"

    def problems(self, running: RunningFilter, known: Metadata) -> list[str]:
        found = [*known.problems, *kept.problems(running.loaded), *record.problems(running.loaded, known)]
        if not all(each.is_whole for each in running.loaded.attachments):
            found.append("`attach` or `detach` was killed halfway, so only a part of it is on; run that again")
        if "pause" in running.loaded:
            from ..bpf import own_maps

            if own_maps.read_pause(running.loaded["pause"])[0]:
                found.append("a reload was killed while it changed Set=, so everything is dropped; run `reload` again")
        if running.loaded.is_machine:
            found += _of_machine(running)
        elif not (known.unit.startswith(CONTAINER) and running.target.is_locked):  # Docker may hold others' ports too.
            found += self._unfiltered_sockets(running, known)
        if running.is_own:
            found += staleness.problems(running.loaded, known, self._stamp)
        return list(dict.fromkeys(found))
