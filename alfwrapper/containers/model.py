"""A container as plain data, whichever runtime has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..addresses.ports import UDP, describe
from ..errors import Error

DOCKER_SOCKET = "/run/docker.sock"
PREFIX = "container:"  # Before a container's name, where a unit's name would stand.
# Whose network a container is in. While Podman starts one, the host's looks like one that it has not made itself.
OWN, HOST, SHARED, FORWARDED, UNCLEAR = "own", "host", "shared", "forwarded", "unclear"


class Published(NamedTuple):
    host: str
    slot: int  # On the host. Its port is 0 until the runtime has picked one.
    inner: int  # The container's own slot.

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'udp' if self.slot >= UDP else 'tcp'}:{host}:{self.slot % UDP}"

    def __str__(self) -> str:
        return f"{self.address} to port {describe(self.inner)}"


class Subnet(NamedTuple):
    """Of a bridge on which there are only containers and this machine."""

    prefix: str
    gateway: str


class Container(NamedTuple):
    runtime: str
    id: str
    name: str
    labels: dict[str, str]  # Ours, without those that the image has too.
    image_labels: dict[str, str]
    network: str = OWN
    subnets: tuple[Subnet, ...] = ()
    ports: tuple[Published, ...] | None = None  # Docker does not tell them while it starts the container.
    obstacle: str = ""  # Why no filter would cover it, and the fix.

    @property
    def unit(self) -> str:
        return PREFIX + self.name

    @property
    def scope(self) -> str:
        return f"{'libpod' if self.runtime == 'podman' else self.runtime}-{self.id}.scope"

    @property
    def entrances(self) -> list[Published]:
        """Its ports, with those that Podman translates for IPv6 too and does not list."""
        is_dual = self.runtime == "podman" and any(":" in each.prefix for each in self.subnets)
        twins = (each._replace(host="::") for each in self.ports or () if is_dual and each.host == "0.0.0.0")
        return sorted({*(self.ports or ()), *twins})

    @classmethod
    def of(cls, fields: Any) -> Container:
        """From its _asdict(), after a trip through JSON. Raises TypeError."""
        found = cls(**fields)
        ports = None if found.ports is None else tuple(Published(*each) for each in found.ports)
        return found._replace(subnets=tuple(Subnet(*each) for each in found.subnets), ports=ports)


class Inspected(NamedTuple):
    container: Container
    pid: int  # 0 unless it runs.
    monitor: int = 0  # Podman's conmon, which holds the published ports.
    is_infra: bool = False  # It only holds a pod's network, and none of its sockets.


class Gone(Error):
    """The runtime has no such container, or no such image."""


@contextmanager
def understood(runtime: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Error(f"{runtime} gave an answer that alfwrapper cannot read ({error!r}); upgrade alfwrapper") from None


def slot_of(port: Any, protocol: str) -> int:
    """A range from which the runtime is yet to pick counts as port 0."""
    return (int(port) if str(port).isdigit() else 0) + (UDP if protocol == "udp" else 0)
