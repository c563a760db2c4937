"""The interface of a target: a place where a filter enforces its rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from ..bpf.kernel_filter import KernelFilter
from ..errors import Error
from ..kernel import diag, links
from ..parsing.prefixes import Prefix
from ..rules.model import Place, Policy
from ..systemd.origin import Origin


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
    def interfaces(self) -> list[links.Link]:
        return links.every()


class Target(ABC):
    """An instance is one place where a running filter is attached."""

    type: ClassVar[str]  # As `status --json` has it.
    place: ClassVar[Place]  # The rules table says which rules apply here.
    judges_every_packet: ClassVar[bool] = False  # Open connections too, so a deny cuts them at once.
    covers_future_ports: ClassVar[bool] = False  # Also those that nothing listens on yet.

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

    def detach(self, loaded: KernelFilter) -> None:
        raise Error(f"{loaded.label.name} is locked on its sockets, and ends with them; stop the program or its unit")
