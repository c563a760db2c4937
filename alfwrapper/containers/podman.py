"""Root's Podman, through its commands. It has no daemon, and its API socket is off by default."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from ..errors import Error
from ..files import shipped
from .model import OWN, SHARED, UNCLEAR, Container, Gone, Published, Subnet, slot_of, understood
from .runtime import Bridge, Runtime

_PROGRAM = "/usr/bin/podman"
_STORES = ("/var/lib/containers/storage/libpod", "/run/libpod")


def _published(mappings: Any) -> Iterator[Published]:
    for each in mappings or ():
        for protocol in {"tcp", "udp"}.intersection((each["protocol"] or "tcp").split(",")):
            slot, inner = slot_of(each["host_port"], protocol), slot_of(each["container_port"], protocol)
            for step in range(each["range"] or 1):
                yield Published(each["host_ip"] or "0.0.0.0", slot + step, inner + step)


class Podman(Runtime):
    name = "podman"

    def _ask(self, *arguments: str, timeout: float | None = None) -> str:
        command, timeout = f"`podman {' '.join(arguments)}`", timeout or self.timeout
        try:
            done = subprocess.run(
                [_PROGRAM, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
                env=shipped.ENVIRONMENT, cwd="/", timeout=timeout,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            raise Error(f"{command} did not answer within {timeout}s; see `podman ps`") from None
        if done.returncode:
            kind = Gone if "no such" in done.stderr else Error
            raise kind(f"{command} failed: {' '.join(done.stderr.split())}")
        return done.stdout

    def is_present(self) -> bool:
        """Any command would set up a store, so one that root has never used is left alone."""
        return os.path.exists(_PROGRAM) and any(map(os.path.isdir, _STORES))

    def obstacle(self) -> str:
        if (manager := self._ask("info", "--format={{.Host.CgroupManager}}").strip()) == "systemd":
            return ""
        fix = 'set cgroup_manager = "systemd" in /etc/containers/containers.conf'
        return f"Podman's {manager} manager starts containers without asking systemd; {fix}"

    def starting(self, identifier: str) -> Container:
        try:
            text = self._ask("generate", "spec", "--compact", "--name=false", identifier)
        except Gone as error:  # It is in another store, and may well have rules.
            raise Error(f"{error}; only the containers in Podman's default store can be started") from None
        with understood(self.name):
            said = json.loads(text)
            mode = f"{said['netns'].get('nsmode', '')}:{said['netns'].get('value', '')}"
            found = self._described(
                identifier, said["name"], said.get("labels"), said.get("image", ""), mode, said.get("Networks")
            )
            ports = tuple(sorted(_published(said.get("portmappings"))))
        if said.get("pod") and not said["netns"]:  # The pod has the networks and the ports, and may be locked.
            return found._replace(network=SHARED)
        is_unclear = found.network == OWN and not said.get("Networks")
        return found._replace(ports=ports, network=UNCLEAR if is_unclear else found.network)

    def identifiers(self) -> list[str]:
        return self._ask("ps", "--all", "--quiet", "--no-trunc").split()

    def pod_members(self, name: str) -> list[str] | None:
        with understood(self.name):
            rows = [each for each in json.loads(self._ask("ps", "--all", "--pod", "--format=json")) if each["Pod"]]
            pods = {row["Pod"] for row in rows if name == row["PodName"] or (row["IsInfra"] and name in row["Names"])}
            return (
                sorted(row["Names"][0] for row in rows if row["Pod"] in pods and not row["IsInfra"]) if pods else None
            )

    def _inspect(self, identifier: str) -> Any:
        return json.loads(self._ask("container", "inspect", identifier, timeout=self.inspect_timeout))[0]

    def _image_labels(self, image: str) -> dict[str, str] | None:
        found: dict[str, str] | None = json.loads(self._ask("image", "inspect", "--format={{json .Labels}}", image))
        return found

    def _bridges(self) -> Iterator[Bridge]:
        for said in json.loads(self._ask("network", "ls", "--format=json")):
            if said["driver"] == "bridge":
                subnets = [Subnet(each["subnet"], each.get("gateway", "")) for each in said.get("subnets") or ()]
                yield Bridge((said["name"], said["id"]), said["network_interface"], subnets)

    def stop(self, identifier: str) -> None:
        self._ask("stop", "--time=0", identifier)
