"""The filter on a cgroup, which covers every socket that the cgroup's processes create.

It is never replaced. When rules need more code, it gets new programs over the same maps, so its live entries, grants
and counters stay where they are.

A guard is a socket filter that is also attached to its program's cgroup, for the same ports only. It keeps
the program from closing those sockets and binding the ports again without a filter.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Callable

from ...addresses import ports
from ...bpf import backends, layouts, peers
from ...bpf.image import TableImage
from ...bpf.kernel_filter import Attachment, KernelFilter
from ...bpf.loader import Backend
from ...errors import Error, NeedsRestart
from ...kernel import cgroups, diag, leaf, sockets
from ...rules.model import Place, Policy
from .. import keeper, metadata
from . import left_behind
from .base import Connection, Job, Name, RunningFilter, Site, Survey, Target

if TYPE_CHECKING:
    from ..keeper.starter import Starter


def require_supported(policy: Policy) -> None:
    why = "your own C filter expects a socket's view of a packet, so it cannot cover a whole service"
    policy.refuse(lambda rule: not rule.places & Place.CGROUP, f"{why}; use --listen or a socket unit")


def listeners_in(path: str, survey: Survey) -> list[diag.Entry]:
    """The sockets that were created in a cgroup, and that anyone can send to."""
    return [entry for number in cgroups.ids(path) for entry in survey.listeners_by_cgroup.get(number, ())]


def _limit_to(loaded: KernelFilter, slots: Iterable[int], refuse: bool) -> None:
    exempt = layouts.Exempt(refuse=refuse, word=(2**64 - 1,) * (ports.SLOTS // 64))
    for slot in slots:
        exempt.word[slot // 64] &= ~(1 << slot % 64)
    loaded["exempt"].put(layouts.FIRST, bytes(exempt))


def ports_with_clients(bound: Iterable[diag.Entry]) -> set[int]:
    """The UDP ports that may have some. A connected socket on a high port is taken for the service's own."""
    return {each.port for each in bound if each.is_unconnected or each.port < layouts.FIRST_EPHEMERAL_PORT}


def _older_ports(path: str) -> set[int]:
    found = diag.listeners((socket.IPPROTO_UDP,), cgroups=cgroups.ids(path)) if cgroups.is_populated(path) else []
    return ports_with_clients(found)


def keeper_does_enough(loaded: KernelFilter, old: metadata.Metadata, new: metadata.Metadata) -> bool:
    """The rules in force tell what it does. The code does not, if a change was killed after it had added some."""
    return new.keeper_kinds <= old.keeper_kinds and new.token_ports == old.token_ports and not keeper.is_missing(loaded)


def new_keeper(backend: Backend, loaded: KernelFilter, known: metadata.Metadata, path: str) -> Starter | None:
    return keeper.prepare(backend, loaded, known, cgroup=path, ports=known.token_ports)


class CgroupTarget(Target):
    type = "cgroup"

    def __init__(self, attachment: Attachment, loaded: KernelFilter, survey: Survey) -> None:
        self.attachment, self.cgroup, self.is_locked = attachment, attachment.path, attachment.guard
        exempt = loaded.first("exempt", layouts.Exempt).word
        self.covers_future_ports = not any(exempt)
        self.listeners = [
            entry
            for entry in listeners_in(self.cgroup, survey)
            if not exempt[entry.slot // 64] >> entry.slot % 64 & 1 and entry.cookie not in loaded.label.cookies
        ]

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[CgroupTarget]:
        """A guard alone is at work only on a port that was retaken."""
        here = (each for each in loaded.attachments if each.namespace == survey.namespace and not loaded.is_machine)
        found = [cls(each, loaded, survey) for each in here if cgroups.exists(each.path, each.id)]
        if found and survey.listeners.keys().isdisjoint(loaded.label.cookies):
            found = [each for each in found if each.listeners or not each.attachment.guard]
        return [each for each in found if not leaf.is_unused(each.cgroup)]

    def extend(self, running: RunningFilter, job: Job) -> tuple[KernelFilter, Starter | None]:
        if self.is_locked:
            return super().extend(running, job)
        require_supported(job.policy)
        loaded, old, new = running.loaded, metadata.read(running.loaded), metadata.of(*job)
        lacking = [kind for kind in job.policy.kinds if kind not in loaded.label.kinds]
        has_moved = self.attachment.namespace != sockets.namespace()  # PrivateNetwork= makes one for each start.
        has_moved |= not cgroups.exists(self.cgroup, self.attachment.id)
        if lacking and (stored := left_behind.LeftBehind.find(loaded, Survey())):
            cause = f"{stored[0].listeners[0].endpoint} is from an earlier run, and cannot get a new kind of rule"
            raise NeedsRestart(f"{cause}; stop the service and then start it, which empties its descriptor store")
        if lacking or has_moved or self.attachment.is_outdated:
            backend = backends.for_cgroup(job.policy)
            loaded = backend.attach_cgroup(loaded, cgroups.open_folder(self.cgroup), False, lacking)
            if self.attachment.is_outdated:
                peers.mark_older(loaded, _older_ports(self.cgroup))
        if not has_moved and not self.attachment.is_outdated and keeper_does_enough(loaded, old, new):
            return loaded, None
        return loaded, new_keeper(running.backend, loaded, new, self.cgroup)

    def detach(self, loaded: KernelFilter) -> None:
        from ...systemd import companion
        from ..keeper import record

        loaded.require_known_format()
        with suppress(Error):  # The cgroup may outlive the filter, and must then not pass for a filtered one.
            if (unit := metadata.read(loaded).origin.unit).endswith(".service") and "/" not in unit:
                companion.remove_link(unit)
        if not self.attachment.guard:
            record.retire(loaded)
        backends.for_cgroup().detach_cgroup(loaded, cgroups.open_folder(self.cgroup))

    def describe(self) -> dict[str, Any]:
        return {"cgroup": self.cgroup}


def filters_on(path: str) -> Iterator[RunningFilter]:
    """This user's filters and guards on a cgroup, from any network namespace. Each has that cgroup as its target."""
    if not os.path.isdir(path):
        return
    survey = Survey()
    for backend, loaded in backends.own_filters(cgroup=path):
        for attachment in loaded.attachments:
            if cgroups.exists(path, attachment.id) and not loaded.is_machine:
                yield RunningFilter(backend, loaded, [CgroupTarget(attachment._replace(path=path), loaded, survey)])


def guard(loaded: KernelFilter, path: str, slots: Iterable[int]) -> None:
    """Attach a socket filter to a cgroup too, before the program is in it.

    A user's own C cannot run there, so behind such a filter a port that is bound again gets nothing.
    """
    if not any(each.is_whole and cgroups.exists(path, each.id) for each in loaded.attachments):
        loaded = backends.for_cgroup().attach_cgroup(loaded, cgroups.open_folder(path), guard=True)
    _limit_to(loaded, slots, refuse=bool(loaded.label.own_filter))


def _protected_as(running: RunningFilter) -> str:
    """The unit or container whose rules a filter has, as `protect` takes it. Empty for rules from a command line."""
    origin = metadata.read(running.loaded).origin
    return f"--container {source.container.name}" if (source := origin.container) else origin.unit


class Cgroup(Site):
    def __init__(
        self,
        path: str,
        name: Name,
        slots: set[int] | None = None,
        enter: Callable[[], None] = lambda: None,
        namespace: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`slots` are the ports to cover, if not all. `enter` is called once the filter is on."""
        super().__init__(name)
        self._slots, self._enter, self._namespace = slots, enter, namespace
        self.cgroup, self._folder = path, cgroups.open_folder(path)
        self.variants, self.number = ["cgroup"], os.fstat(self._folder.fd).st_ino

    def entered(self) -> AbstractContextManager[None]:
        return self._namespace()

    def prepare(self, job: Job, image: TableImage) -> Backend:
        require_supported(job.policy)
        self._backend = backends.for_cgroup(job.policy)
        return self._backend

    def _replaced(
        self, present: Iterable[RunningFilter], is_replaced: Callable[[RunningFilter], bool]
    ) -> list[RunningFilter]:
        """Those that get the job's rules, guards aside. A new filter beside another is refused.

        A packet would have to pass both filters, and each command would show and change only one of them.
        """
        whole = [each for each in present if not each.loaded.label.cookies]
        found = list(filter(is_replaced, whole))
        if whole and not found:
            fix = f"take it off first with `alfwrapper detach {whole[0].name}`"
            if target := _protected_as(whole[0]):
                fix = f"change its rules with `alfwrapper protect {target} --add RULES`"
            raise Error(f"{self.cgroup} has the filter {whole[0].name} already; {fix}")
        return found

    def find(self, job: Job) -> list[RunningFilter]:
        """Rules from the same unit are replaced, and so are those from a command line by another's."""
        present = () if leaf.is_unused(self.cgroup) else filters_on(self.cgroup)
        found = self._replaced(present, lambda each: _protected_as(each) == job.origin.unit)
        for last in () if found else left_behind.of_last_run(job.unit, job.origin.unit, self.name.text):
            here = last.loaded.attachments[0]._replace(path=self.cgroup)
            found = [last._replace(targets=[CgroupTarget(here, last.loaded, Survey())])]
        if found and self.name.is_chosen and self.name.text not in (each.name for each in found):
            raise Error(f"{self.cgroup} has the filter {found[0].name}; use that name, or `detach` it first")
        self.needs_filter = not found
        return found

    def affects(self, connection: Connection) -> bool:
        return any(entry.port == connection.port for entry in listeners_in(self.cgroup, Survey()))

    def load(self, job: Job, backend: Backend) -> None:
        assert self.loaded
        if self._slots is not None:
            _limit_to(self.loaded, self._slots, refuse=False)
        self.keeper = new_keeper(backend, self.loaded, metadata.of(*job), self.cgroup)

    def attach(self, job: Job) -> None:
        if not self.loaded:
            return
        if served := _older_ports(self.cgroup):
            peers.mark_older(self.loaded, served)
        self.loaded = self._backend.attach_cgroup(self.loaded, self._folder, guard=False)

    def take_back(self) -> None:
        if self.loaded:
            CgroupTarget(self.loaded.attachments[0], self.loaded, Survey()).detach(self.loaded)

    def finish(self, job: Job) -> None:
        if cgroups.is_populated(self.cgroup):
            sockets.wait_for_packets_in_flight()
        self._enter()
