"""The steps that put rules in force: a new filter at a site, or a new table in a running filter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from socket import socket
from typing import TYPE_CHECKING

from ..bpf import backends, layouts
from ..bpf.kernel_filter import KernelFilter
from ..bpf.loader import Backend, Loader
from ..enforce import live, metadata, openings, running
from ..enforce.stored import kept, last_good, ledger
from ..enforce.targets.base import Job, RunningFilter, Site
from ..errors import Error, say, warn
from ..kernel import bpf, links
from ..rules.model import Policy
from . import safety
from .apply import Caution, Step, apply
from .repair import repair

if TYPE_CHECKING:
    from ..enforce.keeper.logger import Successor


def precompile(policy: Policy, variants: list[str]) -> KernelFilter:
    """Compile all that these rules need, and have the verifier accept it. Nothing is attached."""
    backend = backends.for_loading(policy, backends.privilege(), [each for each in variants if each != "cgroup"])
    loaded = backend.create("precompile", policy.kinds, variants, [], 1)
    if "cgroup" in variants and isinstance(backend, Loader):
        backend.cgroup_programs(loaded)
    for variant, kind in (("sequence", "sequence"), ("tokens", "keys")):
        if kind in policy.kinds:
            backend.program(loaded, variant)
    return loaded


def _review_interfaces(policy: Policy) -> None:
    """Warn of each interface in the rules that no packet can match at present."""
    for name in sorted({name for part in policy.parts for name in (*part.interfaces, *part.trusted_interfaces)}):
        if not (link := links.by_name(name)):
            warn(f"there is no interface {name} yet; it will count when it appears")
        elif link.master and (master := links.by_index(link.master)):
            warn(f"{name} is part of {master.name}, so its packets count as arriving there; name {master.name} instead")
        elif name not in link.names[: 1 + layouts.ALTNAMES]:
            warn(f"this filter cannot match the alternative name {name}; write {link.name} instead")


class NewRules(Step):
    """One job's rules. All of its filters get the same table. As a step, it saves their last good copies.

    Making it is the slow part of a change, and needs no lock.
    """

    def __init__(self, job: Job, sites: Sequence[Site] = (), remember: bool = True) -> None:
        self.job, self._remember = job, remember
        self._table: bpf.Map | None = None
        self.image = metadata.image(*job)
        self._sites: dict[Site, Backend | None] = {}
        self.names: list[str] = []  # Of its filters, once they are found.
        for site in sites:
            with site.entered():
                backend = self._sites[site] = site.prepare(job, self.image)
            if isinstance(backend, Loader):
                backend.shapes(job.policy.kinds, site.variants)

    def steps(self, filters: Iterable[RunningFilter] = ()) -> list[Step]:
        """`filters` are to get these rules, besides those at the sites."""
        places: dict[int, Site] = {}
        found = list(filters)
        for site in self._sites:
            with site.entered():
                here = site.find(self.job)
            found += here
            places.update((each.loaded.id, site) for each in here)
        replacing = [_Replace(self, each, places.get(each.loaded.id)) for each in repair(found)]
        return [self, *(_Attach(self, site, backend) for site, backend in self._sites.items()), *replacing]

    def enlist(self, name: str, unit: str, replaced: int = 0) -> None:
        self.names.append(name)
        metadata.add_filter(self.image, name, unit, replaced)

    def table(self, backend: Backend) -> bpf.Map:
        if not self._table:
            self._table = backend.table(self.image.pages)
            self.image.write(self._table)
        return self._table

    def create(self, backend: Backend, name: str, site: Site) -> KernelFilter:
        """A swap waits for the kernel, so the table that comes with the first filter is used."""
        pages = 1 if self._table else self.image.pages
        loaded = backend.create(name, self.job.policy.kinds, site.variants, site.sockets, pages)
        if self._table:
            loaded.swap(self._table)
        else:
            self.image.write(table := loaded["table"])
            self._table = table
        return loaded

    def next_logger(
        self, loaded: KernelFilter, table: bpf.Map, cgroup: str, slots: list[int], on: Sequence[socket] = ()
    ) -> Successor | None:
        """None for rules without Log=. Successor explains the arguments."""
        if not any(part.log for part in self.job.policy.parts):
            return None
        from ..enforce.keeper.logger import Successor

        try:
            return Successor(self.job.policy, loaded, table, cgroup, slots, on)
        except Error as error:
            if not self._starts_unit:
                raise
            # For want of a log, no unit must stay down and no machine open. `status` then reports that there is none.
            warn(str(error))
            return None

    def check(self, caution: Caution) -> None:
        self._starts_unit = bool(self.job.unit) and caution is Caution.STARTING

    def record(self) -> None:
        if self._remember and not self.job.origin.container:  # See containers/rules_file.py.
            last_good.remember(self.job.policy, self.job.unit)


class _Attach(Step):
    _logger: Successor | None = None

    def __init__(self, rules: NewRules, site: Site, backend: Backend | None) -> None:
        self._rules, self._site, self._job, self.is_final = rules, site, rules.job, site.is_final
        self._backend = backend if site.needs_filter else None
        if self._backend:
            with site.entered():
                self._name = running.free_name(site)
            self._sibling = next(running.of_service(rules.job.origin.unit), None)
            rules.enlist(self._name, site.unit or rules.job.unit)

    def entered(self) -> AbstractContextManager[None]:
        return self._site.entered()

    def check(self, caution: Caution) -> None:
        if self._site.needs_filter:
            safety.check_new_filter(self._job.policy, self._site.affects, caution)
            if caution is Caution.TYPED and not self._job.unit:
                safety.check_against_machine(self._job.policy, None)

    def load(self) -> None:
        if self._backend:
            site = self._site
            loaded = site.loaded = self._rules.create(self._backend, self._name, site)
            kept.restore(loaded)
            if self._sibling:
                ledger.inherit(loaded, self._sibling.loaded)
            site.load(self._job, self._backend)
            self._logger = self._rules.next_logger(loaded, loaded["table"], site.cgroup, [], site.sockets)

    @contextmanager
    def swap(self) -> Iterator[None]:
        self._site.attach(self._job)
        try:
            if self._site.keeper:
                self._site.keeper.start()
            yield
            if self._site.loaded:
                openings.publish(self._site.loaded)
        except BaseException:
            self._site.take_back()
            raise

    def record(self) -> None:
        if self._logger:
            self._logger.take_office(is_first=True)
        self._site.finish(self._job)
        if self._site.loaded:
            _review_interfaces(self._job.policy)


class _Replace(Step):
    """Live entries, grants, counters and connections stay."""

    _logger: Successor | None = None

    def __init__(self, rules: NewRules, current: RunningFilter, site: Site | None) -> None:
        self._rules, self._current, self._site = rules, current, site
        self._old = metadata.read(current.loaded)
        unit = (site.unit or rules.job.unit) if site else self._old.unit
        rules.enlist(current.loaded.label.name, unit, current.loaded["table"].id)

    def entered(self) -> AbstractContextManager[None]:
        return self._site.entered() if self._site else nullcontext()

    def check(self, caution: Caution) -> None:
        safety.check_new_table(self._rules.job.policy, self._current, caution)

    def load(self) -> None:
        current, job = self._current, self._rules.job
        self._loaded, self._keeper = current.target.extend(current, job)
        self._own_maps_changed: AbstractContextManager[None] = nullcontext()
        if job.policy.filter or self._loaded.label.own_filter:
            from ..bpf.own_filter import reloading

            self._own_maps_changed = reloading(self._loaded, job.policy)
        self._table = self._rules.table(current.backend)
        slots = [entry.slot for entry in current.listeners]
        self._logger = self._rules.next_logger(self._loaded, self._table, current.cgroup, slots)

    @contextmanager
    def swap(self) -> Iterator[None]:
        loaded, earlier = self._loaded, self._loaded["table"]
        if self._keeper:
            self._keeper.start()
        live.drop_void_grants(loaded, self._old)  # In case the last change was killed before it got to that.
        with openings.changing(loaded, self._rules.job), self._own_maps_changed:
            loaded.swap(self._table)
            try:
                yield
            except BaseException:
                loaded.swap(earlier)
                raise

    def record(self) -> None:
        policy = self._rules.job.policy
        if self._logger:
            self._logger.take_office(is_first=False)
        else:
            from ..enforce.keeper import record

            record.retire_logger(self._loaded)
        live.drop_void_grants(self._loaded, metadata.read(self._loaded))
        if self._keeper and not self._current.target.is_locked:
            _review_interfaces(policy)
        origin = self._rules.job.origin  # A unit's or a container's rules may only have been added to.
        is_same_owner = origin.container or (origin.unit and origin.unit == self._old.origin.unit)
        if self._site and self._site.is_final and not is_same_owner and self._old.summary != policy.summary:
            say(f"these rules replace the earlier ones of {self._current.name}")


def set_rules(job: Job, sites: Sequence[Site], caution: Caution, *more: Step, remember: bool = True) -> list[str]:
    """Put rules on all of these sites, or on none. Returns the names of their filters."""
    rules = NewRules(job, sites, remember)
    apply(lambda: [*rules.steps(), *more], caution)
    return rules.names
