"""The interface of a target: a place where a filter enforces its rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...addresses.prefixes import Prefix
from ...bpf.kernel_filter import KernelFilter
from ...errors import Error
from ...kernel import diag, links, sockets
from ...rules.model import Place, Policy
from ...systemd.origin import Origin

if TYPE_CHECKING:
    from ...bpf.image import TableImage
    from ..running import RunningFilter


class Job(NamedTuple):
    """Rules to enforce, and what to call the filter."""

    policy: Policy
    origin: Origin
    name: str
    name_is_chosen: bool = False  # The user gave the name, so no other will do.
    unit: str = ""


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


class Target(ABC):
    """An instance is one place where a running filter is attached."""

    type: ClassVar[str]  # As `status --json` has it.
    place: ClassVar[Place]  # The rules table says which rules apply here.
    judges_every_packet: ClassVar[bool] = False  # Open connections too, so a deny cuts them at once.

    covers_future_ports = False  # Also those that nothing listens on yet.
    listeners: Sequence[diag.Entry] = ()  # The sockets whose traffic it judges.

    @classmethod
    @abstractmethod
    def attach(cls, job: Job, where: Any) -> Any:
        """Enforce the job's rules there, or raise Error and leave it as it was."""

    @classmethod
    @abstractmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> Sequence[Target]:
        """The places of this type where a filter is at work."""

    def describe(self) -> dict[str, Any]:
        """Its own fields for `status --json`."""
        return {}

    def affects(self, connection: Connection) -> bool:
        return any(entry.port == connection.port for entry in self.listeners)

    def renew(self, current: RunningFilter, policy: Policy, image: TableImage) -> RunningFilter | None:
        """For a target that can replace a filter whose code cannot enforce new rules. None keeps the filter."""
        return None

    def detach(self, loaded: KernelFilter) -> None:
        raise Error(f"{loaded.label.name} is locked on its sockets, and ends with them; stop the program or its unit")
