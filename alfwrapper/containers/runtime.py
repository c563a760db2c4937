"""What Docker and Podman have in common. Both describe a container in the same JSON."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from ..kernel import cgroups
from . import labels
from .model import FORWARDED, HOST, OWN, SHARED, Container, Gone, Inspected, Published, Subnet, slot_of, understood

_ORCHESTRATORS = {"com.docker.swarm.task.id": "Swarm", "io.kubernetes.pod.uid": "Kubernetes"}
_PLAIN_RUNTIMES = ("runc", "crun", "io.containerd.runc.v2", "youki")


class Bridge(NamedTuple):
    names: tuple[str, ...]  # Of its network.
    interface: str
    subnets: list[Subnet]

    @property
    def is_local(self) -> bool:
        """With a port of another kind, other machines have addresses in its subnets too."""
        with suppress(FileNotFoundError):
            return all(name.startswith("veth") for name in os.listdir(f"/sys/class/net/{self.interface}/brif"))
        return False


def _published(bindings: Any) -> Iterator[Published]:
    for key, hosts in (bindings or {}).items():
        port, _, protocol = key.partition("/")
        for each in (hosts or ()) if protocol in ("tcp", "udp") else ():
            yield Published(each["HostIp"] or "0.0.0.0", slot_of(each["HostPort"], protocol), slot_of(port, protocol))


class Runtime(ABC):
    """An instance serves one command, and asks each question once."""

    name: ClassVar[str]
    timeout: float = 45  # Seconds for which it may keep us waiting.
    inspect_timeout: float = timeout  # Likewise for `inspect`, which waits until a start has ended.

    @abstractmethod
    def is_present(self) -> bool: ...

    @abstractmethod
    def obstacle(self) -> str:
        """Why none of its containers can be filtered, and the fix."""

    @abstractmethod
    def starting(self, identifier: str) -> Container:
        """The runtime holds this container's lock, and waits for us. So this asks only what needs no lock."""

    @abstractmethod
    def identifiers(self) -> list[str]:
        """Of all its containers, also the stopped ones."""

    @abstractmethod
    def _inspect(self, identifier: str) -> Any: ...

    @abstractmethod
    def _image_labels(self, image: str) -> dict[str, str] | None: ...

    @abstractmethod
    def _bridges(self) -> Iterable[Bridge]: ...

    @abstractmethod
    def stop(self, identifier: str) -> None:
        """At once, and so that no restart policy starts it again."""

    def pod_members(self, name: str) -> list[str] | None:
        """None unless this is the name of a pod, or of its infra container."""
        return None

    @cached_property
    def _local_bridges(self) -> list[Bridge]:
        return [each for each in self._bridges() if each.is_local]

    def _subnets(self, networks: Iterable[str]) -> tuple[Subnet, ...]:
        wanted = set(networks)
        bridges = self._local_bridges if wanted else []
        return tuple(sorted(subnet for each in bridges if wanted.intersection(each.names) for subnet in each.subnets))

    def _described(self, identifier: str, name: str, given: Any, image: str, mode: str, networks: Any) -> Container:
        """`given` are all its labels. The runtime has mixed the image's into them."""
        ours = labels.ours(given or {})
        of_image = (self._image_labels(image) or {}) if ours and image else {}
        inherited = {key: value for key, value in ours.items() if of_image.get(key) == value}
        own = {key: value for key, value in ours.items() if key not in inherited}
        found = Container(self.name, identifier, name.lstrip("/"), own, inherited)
        for label, orchestrator in _ORCHESTRATORS.items():
            if label in (given or {}):
                return found._replace(obstacle=f"{orchestrator} hides its clients' addresses; run it without that")
        kind, _, other = mode.partition(":")
        if kind == "container":
            return found._replace(network=SHARED, subnets=self.starting(other).subnets)
        if kind in ("host", "slirp4netns", "pasta"):
            return found._replace(network=HOST if kind == "host" else FORWARDED)
        return found._replace(network=OWN, subnets=self._subnets(networks or ()))

    def inspect(self, identifier: str) -> Inspected:
        """It waits until a start has ended."""
        with understood(self.name):
            said = self._inspect(identifier)
            settings, state, network = said["HostConfig"], said["State"], said["NetworkSettings"]
            found = self._described(
                said["Id"], said["Name"], said["Config"]["Labels"], said["Image"], settings["NetworkMode"],
                network.get("Networks"),
            )  # fmt: skip
            pid = int(state["Pid"] or 0)
            ports = tuple(sorted(_published(network["Ports"] if pid else settings["PortBindings"])))
            found = found._replace(ports=ports if found.network != HOST else ())
            runs_on = os.path.basename(said.get("OCIRuntime") or settings["Runtime"])
            is_in_scope = settings.get("CgroupManager", "systemd") == "systemd"
            is_in_scope &= settings.get("Cgroups", "default") not in ("split", "disabled")
            monitor = int(state.get("ConmonPid") or 0)
        if runs_on not in _PLAIN_RUNTIMES:
            found = found._replace(obstacle=f"under {runs_on}, its sockets may not be this kernel's; use runc or crun")
        elif not is_in_scope or (pid and (name := cgroups.name_of(pid)) and f"/{found.scope}/" not in f"{name}/"):
            fix = "run it with the systemd cgroup driver and --cgroups=enabled, or protect the service that it is in"
            found = found._replace(obstacle=f"it has no systemd scope of its own; {fix}")
        return Inspected(found, pid, monitor, bool(said.get("IsInfra")))

    def by_name(self, name: str) -> Inspected | None:
        """A runtime also takes the start of an ID for a name."""
        with suppress(Gone):
            return self.inspect(name)
        return None

    def every(self) -> Iterator[Inspected]:
        for identifier in self.identifiers():
            with suppress(Gone):
                yield self.inspect(identifier)
