"""Docker, through its Engine API."""

from __future__ import annotations

import errno
import http.client
import ipaddress
import json
import os
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ..errors import Error
from .model import DOCKER_SOCKET, Container, Gone, Subnet, understood
from .runtime import Bridge, Runtime


def _subnet(config: Any) -> Subnet:
    network = ipaddress.ip_network(config["Subnet"], strict=False)
    return Subnet(str(network), (config.get("Gateway") or str(network[1])).partition("/")[0])


class Docker(Runtime):
    name = "docker"

    def __init__(self, path: str = DOCKER_SOCKET) -> None:
        self._path = path

    def _ask(self, path: str, method: str = "GET", timeout: float | None = None) -> Any:
        connection = http.client.HTTPConnection("docker")
        try:
            with socket.socket(socket.AF_UNIX) as connection.sock:
                connection.sock.settimeout(timeout or self.timeout)
                connection.sock.connect(self._path)
                connection.request(method, path)
                with connection.getresponse() as response:
                    body = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise Error(f"Docker does not answer on {self._path} ({error}); see `systemctl status docker`") from None
        if response.status >= 300:
            kind = Gone if response.status == 404 else Error
            raise kind(f"Docker refused {method} {path}: {body.decode(errors='replace').strip()}")
        with understood(self.name):
            return json.loads(body or "null")

    def is_present(self) -> bool:
        """Its socket outlasts it, and podman-docker makes that path a link to Podman's."""
        if os.path.islink(self._path) and "podman" in os.readlink(self._path):
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(self.timeout)
            return os.path.exists(self._path) and probe.connect_ex(self._path) != errno.ECONNREFUSED

    def obstacle(self) -> str:
        with understood(self.name):
            said = self._ask("/info")
            if said["CgroupDriver"] != "systemd":
                fix = 'put "exec-opts": ["native.cgroupdriver=systemd"] into /etc/docker/daemon.json'
                return f"Docker's {said['CgroupDriver']} driver starts containers without asking systemd; {fix}"
            if said["Swarm"]["LocalNodeState"] != "inactive":
                return "Docker is part of a swarm, which hides its clients' addresses; use a firewall in front of it"
        return ""

    def starting(self, identifier: str) -> Container:
        with understood(self.name):
            wanted = quote(json.dumps({"id": [identifier]}))
            for said in self._ask(f"/containers/json?all=1&filters={wanted}"):
                name = min(said["Names"], key=lambda each: each.count("/"))  # The others are from --link.
                mode, networks = said["HostConfig"]["NetworkMode"], said["NetworkSettings"]["Networks"]
                return self._described(said["Id"], name, said["Labels"], said["ImageID"], mode, networks)
        raise Gone(f"Docker has no container {identifier}")

    def identifiers(self) -> list[str]:
        with understood(self.name):
            return [each["Id"] for each in self._ask("/containers/json?all=1")]

    def _inspect(self, identifier: str) -> Any:
        return self._ask(f"/containers/{quote(identifier, safe='')}/json", timeout=self.inspect_timeout)

    def _image_labels(self, image: str) -> dict[str, str] | None:
        try:
            found: dict[str, str] | None = (self._ask(f"/images/{quote(image)}/json")["Config"] or {}).get("Labels")
        except Gone:
            raise Error(f"its image {image} is gone, so its own labels cannot be told apart; create it anew") from None
        return found

    def _bridges(self) -> Iterator[Bridge]:
        for said in self._ask("/networks"):
            if said["Driver"] == "bridge":
                interface = (said["Options"] or {}).get("com.docker.network.bridge.name", f"br-{said['Id'][:12]}")
                yield Bridge((said["Name"], said["Id"]), interface, list(map(_subnet, said["IPAM"]["Config"] or ())))

    def stop(self, identifier: str) -> None:
        self._ask(f"/containers/{identifier}/stop?t=0", "POST")
