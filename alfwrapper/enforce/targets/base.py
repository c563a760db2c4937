"""What every kind of target offers. A Site is a place where rules are wanted, and a Target one where a filter is."""

from __future__ import annotations

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...addresses import values
from ...addresses.prefixes import Prefix
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import Backend
from ...errors import Error, NeedsRestart
from ...kernel import diag, links, privileges, sockets
from ...rules.model import Policy
from ...rules.table import RULES
from ...systemd.origin import Origin
from .. import keeper, metadata

if TYPE_CHECKING:
    from ..keeper.starter import Starter


class Job(NamedTuple):
    """Rules to enforce, where they come from, and the unit that they are for."""

    policy: Policy
    origin: Origin
    unit: str = ""


class Name(NamedTuple):
    """What to call a new filter."""

    text: str
    is_chosen: bool = False  # The user gave it, so no other will do.

    @classmethod
    def of(cls, chosen: str | None, unit: str, other: str = "") -> Name:
        """The chosen name, or else the unit's, or else that of the program, cgroup or interface."""
        return cls(chosen or values.as_name(unit.rpartition(".")[0] or os.path.basename(other)), bool(chosen))


class Connection(NamedTuple):
    """An incoming TCP connection."""

    client: Prefix
    port: int


class Survey:
    """What this network namespace has. Each list is fetched once, and only when a target asks for it."""

    @cached_property
    def listeners(self) -> dict[int, diag.Entry]:
        """By cookie."""
        return {entry.cookie: entry for entry in diag.listeners()}

    @cached_property
    def listeners_by_cgroup(self) -> dict[int, list[diag.Entry]]:
        """Without the connected UDP sockets."""
        found: dict[int, list[diag.Entry]] = {}
        for entry in self.listeners.values():
            if entry.is_unconnected:
                found.setdefault(entry.cgroup, []).append(entry)
        return found

    @cached_property
    def namespace(self) -> int:
        return sockets.namespace()

    @cached_property
    def interfaces(self) -> list[links.Link]:
        return links.every()


class RunningFilter(NamedTuple):
    backend: Backend
    loaded: KernelFilter
    targets: Sequence[Target]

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

    @property
    def cgroup(self) -> str:
        return next((target.cgroup for target in self.targets if target.cgroup), "")

    def affects(self, connection: Connection) -> bool:
        return any(target.affects(connection) for target in self.targets)

    def again(self) -> RunningFilter:
        """The same filter, with the code and the table that it has now."""
        if (loaded := self.backend.again(self.loaded)) is None:
            raise Error(f"{self.name} has just closed; start it again")
        return self._replace(loaded=loaded)


class Target(ABC):
    type: ClassVar[str]  # As `status --json` has it.
    judges_every_packet: ClassVar[bool] = False  # Open connections too, so a deny cuts them at once.
    is_locked = True  # Its code cannot change.
    covers_future_ports = False  # Also those that nothing listens on yet.
    cgroup = ""  # Whose processes it covers.
    listeners: Sequence[diag.Entry] = ()  # The sockets whose traffic it judges.

    @classmethod
    @abstractmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> Sequence[Target]:
        """The places of this type where a filter is at work."""

    def describe(self) -> dict[str, Any]:
        """Its own fields for `status --json`."""
        return {}

    def affects(self, connection: Connection) -> bool:
        return any(entry.port == connection.port for entry in self.listeners)

    def extend(self, running: RunningFilter, job: Job) -> tuple[KernelFilter, Starter | None]:
        """Make a filter able to enforce new rules, without changing its verdicts.

        Returns the filter, and a keeper to start if it needs another.
        """
        loaded, titles = running.loaded, []
        for part in job.policy.parts:
            for key, rule in part.rules.items():
                # For a service's socket, the filter on that service's cgroup enforces the outgoing rules.
                is_elsewhere = rule.is_outgoing and job.origin.unit.endswith(".service")
                if rule.kind and rule.kind not in loaded.label.kinds and not is_elsewhere:
                    titles.append(f"the first {f'{key}=' if key in RULES else 'section for ports'}")
        if titles:
            raise NeedsRestart(
                f"{running.name}: the socket must be restarted for {' and '.join(dict.fromkeys(titles))}"
            )
        if not keeper.is_missing(loaded):
            return loaded, None
        guarded = next((each.path for each in loaded.attachments if each.guard), "")
        served = [entry.endpoint for entry in running.listeners]
        return loaded, keeper.prepare(running.backend, loaded, metadata.of(*job), served, cgroup=guarded)

    def detach(self, loaded: KernelFilter) -> None:
        raise Error(f"{loaded.label.name} is locked on its sockets, and ends with them; stop the program or its unit")


class Site(ABC):
    """For one change. control/new_rules.py calls the methods in the order in which they stand here."""

    variants: list[str]  # The programs that a filter needs here.
    number: int  # It tells the filter from another with the same default name: a port, for example.
    sockets: Sequence[socket.socket] = ()  # Those that a new filter is for.
    cgroup = ""  # Whose processes a new filter will cover, if only as their guard.
    is_final = False  # A filter cannot be taken off again.
    listens_later = False  # A new filter is not seen to be at work when the change ends.
    needs_filter = True
    loaded: KernelFilter | None = None  # The new filter.
    keeper: Starter | None = None  # Its keeper, which starts once it is attached.

    def __init__(self, name: Name, unit: str = "") -> None:
        """`unit` is that of the filter, if it is not the job's."""
        self.name, self.unit = name, unit

    def entered(self) -> AbstractContextManager[None]:
        """The network namespace that the site is in."""
        return nullcontext()

    @abstractmethod
    def prepare(self, job: Job, image: TableImage) -> Backend | None:
        """Before the lock: refuse rules that cannot be enforced here, and choose who would make a filter."""

    def find(self, job: Job) -> list[RunningFilter]:
        """The filters here whose rules the job replaces. It may clear `needs_filter`."""
        return []

    @abstractmethod
    def affects(self, connection: Connection) -> bool: ...

    def load(self, job: Job, backend: Backend) -> None:  # noqa: B027
        """Do all that can fail and changes no verdict, now that `loaded` is made."""

    @abstractmethod
    def attach(self, job: Job) -> None: ...

    def take_back(self) -> None:  # noqa: B027
        """After attach(), when a later step fails."""

    def finish(self, job: Job) -> None:  # noqa: B027
        """All rules of the change are in force."""
