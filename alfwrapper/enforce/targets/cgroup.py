"""The filter on a cgroup, which covers every socket that the cgroup's processes create.

A guard is a socket filter that is also attached to its program's cgroup, for the same ports only. It keeps
the program from closing those sockets and binding the ports again without a filter.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from ...addresses import ports
from ...addresses.values import SECOND
from ...bpf import backends, layouts
from ...bpf.image import TableImage
from ...bpf.kernel_filter import Attachment, KernelFilter, now
from ...bpf.loader import Backend
from ...errors import Error
from ...kernel import cgroups, diag, leaf, sockets
from ...rules.model import Place, Policy
from .. import files, live, metadata, running
from ..keeper import record
from ..running import RunningFilter
from . import creation, swapping
from .base import Job, Survey, Target

# What a filter that takes another's place starts with.
_CARRIED_OVER = ("live", "any_live", "grants", "seen", "flows", "clients", "refusals", "exempt")
# How long a socket that is older than the filter may go on answering requests. Servers use low ports.
_SETTLING = {True: 10 * SECOND, False: SECOND // 4}
_FIRST_EPHEMERAL_PORT = 32768


class Cgroup(NamedTuple):
    path: str
    enter: Callable[[], None] = lambda: None  # Called once the filter is on.
    slots: set[int] | None = None  # The ports to cover, if not all.


def require_supported(policy: Policy) -> None:
    why = "your own C filter expects a socket's view of a packet, so it cannot cover a whole service"
    policy.refuse(lambda rule: not rule.places & Place.CGROUP, f"{why}; use --listen or a socket unit")


def _limit_to(loaded: KernelFilter, slots: Iterable[int], refuse: bool) -> None:
    exempt = layouts.Exempt(refuse=refuse, word=(2**64 - 1,) * (ports.SLOTS // 64))
    for slot in slots:
        exempt.word[slot // 64] &= ~(1 << slot % 64)
    loaded["exempt"].put(layouts.FIRST, bytes(exempt))


def listeners_in(path: str, survey: Survey) -> list[diag.Entry]:
    """The sockets that were created in a cgroup, and that anyone can send to."""
    ids = cgroups.ids(path)
    return [entry for number in ids for entry in survey.listeners_by_cgroup.get(number, ())]


def _let_old_sockets_settle(loaded: KernelFilter, path: str) -> None:
    """filters/stock/peers.h says why."""
    for entry in listeners_in(path, Survey()):
        if not entry.endpoint.tcp:
            until = now() + _SETTLING[entry.port < _FIRST_EPHEMERAL_PORT]
            loaded["flows"].put(bytes(layouts.Peer(head=entry.port << 16)), until.to_bytes(8, "little"))


def _token_ports(known: metadata.Metadata) -> ports.Ports:
    """The TCP ports whose rules have keys."""
    edges = sorted(
        {1, ports.UDP, *(at for each in known.sections if each.ports for span in each.ports.spans for at in span)}
    )
    spans = (range(start, stop) for start, stop in zip(edges, edges[1:]) if stop <= ports.UDP)
    return ports.Ports.of(span for span in spans if known.section(span.start).has_keys)


def _create(backend: Backend, job: Job, image: TableImage, where: Cgroup, earlier: KernelFilter | None) -> KernelFilter:
    """With `earlier`, both filters are on for a moment, and a packet must pass both."""
    folder, name = cgroups.open_folder(where.path), earlier.label.name if earlier else ""
    with creation.new_filter(backend, job, image, ["cgroup"], os.fstat(folder.fd).st_ino, name=name) as loaded:
        if earlier:
            for role in (role for role in _CARRIED_OVER if role in earlier and role in loaded):
                for key, value in earlier[role].items().items():
                    loaded[role].put(key, value)
            live.drop_void_grants(loaded, metadata.read(loaded))
        elif where.slots is not None:
            _limit_to(loaded, where.slots, refuse=False)
        token_ports = _token_ports(metadata.read(loaded))
        if keeper := creation.prepare_keeper(backend, loaded, [], job.origin.unit, where.path, token_ports):
            keeper.start()
        try:
            if not earlier:
                _let_old_sockets_settle(loaded, where.path)
            attached = backend.attach_cgroup(loaded, folder, guard=False)
        except BaseException:
            record.retire(loaded)
            raise
        if earlier:
            backend.detach_cgroup(earlier, folder)
            record.retire(earlier)
        if cgroups.is_populated(where.path):
            sockets.wait_for_packets_in_flight()
        where.enter()
    return attached


class CgroupTarget(Target):
    type = "cgroup"
    place = Place.CGROUP

    def __init__(self, attachment: Attachment, loaded: KernelFilter, survey: Survey) -> None:
        self.attachment, self.path, self.is_guard = attachment, attachment.path, attachment.guard
        exempt = loaded.first("exempt", layouts.Exempt).word
        self.covers_future_ports = not any(exempt)
        self.listeners = [
            entry
            for entry in listeners_in(self.path, survey)
            if not exempt[entry.slot // 64] >> entry.slot % 64 & 1 and entry.cookie not in loaded.label.cookies
        ]

    @classmethod
    def attach(cls, job: Job, where: Cgroup) -> str:
        """Returns the filter's name. Rules that came from the same unit, or from a command line, are replaced."""
        require_supported(job.policy)
        backend = backends.for_cgroup(job.policy)
        cgroups.open_folder(where.path)
        image = metadata.image(job.policy, job.origin, job.unit)
        is_new = os.path.basename(where.path).startswith(leaf.PREFIX) and not cgroups.is_populated(where.path)
        for earlier in () if is_new else filters_on(where.path):
            if not earlier.loaded.label.cookies and metadata.read(earlier.loaded).origin.unit == job.origin.unit:
                if job.name_is_chosen and job.name != earlier.name:
                    raise Error(f"{where.path} has the filter {earlier.name}; use that name, or `detach` it first")
                with files.locked(earlier.loaded):
                    swapping.replace(earlier, job.policy, image)
                return earlier.name
        return _create(backend, job, image, where, None).label.name

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[Target]:
        """A guard alone is at work only on a port that was retaken, and the filter of `run` while its program runs."""
        here = (each for each in loaded.attachments if each.namespace == survey.namespace)
        found = [cls(each, loaded, survey) for each in here if cgroups.exists(each.path, each.id)]
        has_sockets = bool(found) and not survey.listeners.keys().isdisjoint(loaded.label.cookies)
        return [
            each
            for each in found
            if (has_sockets or each.listeners or not each.is_guard)
            and (not os.path.basename(each.path).startswith(leaf.PREFIX) or cgroups.is_populated(each.path))
        ]

    def describe(self) -> dict[str, Any]:
        return {"cgroup": self.path}

    def renew(self, current: RunningFilter, policy: Policy, image: TableImage) -> RunningFilter | None:
        """Nothing is locked here, so rules that need other code get a new filter."""
        if self.is_guard:
            return None
        require_supported(policy)
        loaded, known = current.loaded, metadata.read(current.loaded)
        if (
            set(policy.kinds) <= set(loaded.label.kinds)
            and self.attachment.namespace == Survey().namespace
            and _token_ports(known) == _token_ports(metadata.of(policy, known.origin, known.unit))
            and not record.is_missing(loaded)
        ):
            return None
        job = Job(policy, known.origin, loaded.label.name, unit=known.unit)
        new = _create(backends.for_cgroup(policy), job, image, Cgroup(self.path), loaded)
        return RunningFilter(current.backend, new, [CgroupTarget(new.attachments[0], new, Survey())])

    def detach(self, loaded: KernelFilter) -> None:
        from ...systemd import companion

        with suppress(Error):  # The cgroup may outlive the filter, and must then not pass for a filtered one.
            if (unit := metadata.read(loaded).origin.unit).endswith(".service") and "/" not in unit:
                companion.remove_link(unit)
        backends.for_cgroup().detach_cgroup(loaded, cgroups.open_folder(self.path))
        if not self.is_guard:
            record.retire(loaded)


def filters_on(path: str) -> Iterator[RunningFilter]:
    """This user's filters and guards on a cgroup, from any network namespace. Each has that cgroup as its target."""
    backend, survey = backends.for_finding(), Survey()
    for loaded in backend.every() if backend and os.path.isdir(path) else ():
        for attachment in loaded.attachments:
            if backend and loaded.owner == os.geteuid() and cgroups.exists(path, attachment.id):
                yield RunningFilter(backend, loaded, [CgroupTarget(attachment._replace(path=path), loaded, survey)])


def guard(loaded: KernelFilter, path: str, slots: Iterable[int]) -> None:
    """Attach a socket filter to a cgroup too, before the program is in it. A user's own C cannot run there,
    so behind such a filter a port that is bound again gets nothing."""
    if not any(cgroups.exists(path, each.id) for each in loaded.attachments):
        attached = backends.for_cgroup().attach_cgroup(loaded, cgroups.open_folder(path), guard=True)
        _limit_to(attached, slots, refuse=bool(loaded.label.own_filter))


def foreign_listeners(path: str) -> list[diag.Entry]:
    """Unfiltered sockets that a cgroup's processes hold, but that were created outside it."""
    ids, survey, inodes = cgroups.ids(path), Survey(), set[int]()
    for pid in cgroups.processes(path):
        with suppress(OSError):
            inodes.update(sockets.open_in(pid))
    listeners = (entry for entry in survey.listeners.values() if entry.inode in inodes and entry.is_unconnected)
    foreign = {entry.cookie: entry for entry in listeners if entry.cgroup not in ids}
    for each in running.every() if foreign and backends.for_finding() else ():
        for entry in each.listeners:
            foreign.pop(entry.cookie, None)
    return list(foreign.values())
