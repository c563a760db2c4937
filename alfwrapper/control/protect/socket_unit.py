"""Puts rules on an installed socket unit, all or nothing."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from glob import glob
from typing import NamedTuple

from ...addresses.listen import Listen
from ...enforce.targets import socket_filter
from ...enforce.targets.base import RunningFilter
from ...errors import Error, warn
from ...kernel import diag, sockets
from ...kernel.processes import if_killed
from ...rules.model import Policy
from ...systemd import manager, own_command, steering
from ...systemd.manager import UnitProperties, systemctl
from ...systemd.units import Unit
from .. import carried_bans, new_rules, safety
from ..guard_and_detach import detach
from ..hooks import attaching, future_cgroup
from . import base, drop_ins

_SETTLING_SECONDS = 1  # systemd calls a service of Type=simple started before its program has done anything.


def precompile(policy: Policy, addresses: list[Listen], is_guarded: bool) -> None:
    """Compile what the hook of a socket unit and its service's companion will load."""
    variants = sorted({"tcp" if address.tcp else "udp" for address in addresses})
    socket_filter.require_attachable(new_rules.precompile(policy, variants))
    if is_guarded:
        with suppress(Error):  # Where a guard is impossible, the companion says so and goes on.
            new_rules.precompile(policy, [*variants, "cgroup"])


def _configured_sshd_ports() -> set[int]:
    """For an sshd that is stopped. `sshd -T` fails then, because its folder under /run is gone."""
    ports: set[int] = set()
    for path in glob("/etc/ssh/sshd_config") + glob("/etc/ssh/sshd_config.d/*.conf"):
        with suppress(OSError), open(path, errors="replace") as file:
            ports.update(map(int, re.findall(r"(?im)^[ \t]*Port[ \t=]+([0-9]+)", file.read())))
    return ports


def _is_filtered(unit: UnitProperties) -> bool:
    with suppress(Error):
        return attaching.is_filtered(unit)
    return False


class _Running(NamedTuple):
    socket: bool
    service: bool


class ProtectedSocket(base.Protected):
    """A socket unit and its service. Only plan() reads their files, so that a typo there cannot stop --undo."""

    def __init__(self, name: str) -> None:
        self._socket = UnitProperties(name)
        name = self._socket.name
        self._service: UnitProperties | None = None  # With Accept=yes, each connection has its own.
        if self._socket.value("Accept") == "yes":
            self._service_name = f"{name.removesuffix('.socket').partition('@')[0]}@.service"
        else:
            self._service = UnitProperties(self._socket.words("Triggers")[0])
            self._service_name = self._service.name
        super().__init__(name, (drop_ins.rules_path(name), drop_ins.service_path(name, self._service_name)))
        self._units = [name, self._service_name] if self._service else [name]
        others = [each for each in (self._service.triggers if self._service else ()) if each.endswith(".socket")]
        self._siblings = [each for each in map(UnitProperties, sorted(set(others) - {name})) if each.active]
        self._before = _Running(self._socket.active, bool(self._service and self._service.active))
        self._tries_service = False

    @cached_property
    def _dependents(self) -> list[str]:
        """Those that ran before the first stop."""
        return manager.running_dependents([*self._units, *(each.name for each in self._siblings)])

    @property
    def _was_stopped(self) -> bool:
        """Whether the socket was stopped before the first `protect`."""
        text = self.in_force[self.paths[0]] or self.permanent[self.paths[0]]
        return drop_ins.WAS_STOPPED in text if text else not self._before.socket

    def read_unit(self) -> Unit:
        return self._socket.read()

    def has_all_filters(self, filters: list[RunningFilter]) -> bool:
        return _is_filtered(self._socket) and bool(filters)

    def _rivals(self) -> list[UnitProperties]:
        """Services that cannot run together with the socket, as Fedora's sshd.service and sshd.socket."""
        names = self._socket.words("Conflicts") + self._socket.words("ConflictedBy")
        return list(filter(None, map(manager.find, sorted({name for name in names if name.endswith(".service")}))))

    def _remove_guard(self) -> None:
        """The guard stays on the service's cgroup for as long as that has processes, such as sshd's open logins."""
        detach(lambda: attaching.filters_from(self.name, UnitProperties(self._service_name).cgroup()))

    def _restart(self, running: _Running, is_protected: bool, rivals: Sequence[str] = ()) -> None:
        # The service's other sockets could start it halfway, and then systemd would not start ours.
        siblings, dependents = [sibling.name for sibling in self._siblings], self._dependents

        def restart() -> None:
            systemctl("stop", "--", *self._units, *siblings)
            if self._service and not is_protected:
                self._remove_guard()
            with suppress(Error):  # It fails for a unit that is no longer loaded.
                systemctl("reset-failed", "--", *self._units)
            manager.start_in_turn(
                [self.name] if running.socket else [],
                siblings,
                [self._service_name] if running.service else [],
                dependents,
                list(rivals),
            )

        with carried_bans.across_restart(self.name), if_killed(restart):
            restart()

    def _try_service(self) -> None:
        """Otherwise the first client would find out that the service cannot start."""
        if not self._before.service:
            systemctl("start", "--", self._service_name)
        time.sleep(_SETTLING_SECONDS)
        service = UnitProperties(self._service_name)
        if service.value("Result") != "success" or service.value("NRestarts") != "0":
            raise Error(f"{service.name} fails when it is given the socket; see `systemctl status {service.name}`")
        if not self._before.service:
            systemctl("stop", "--", service.name)

    def activate(self, texts: base.Texts) -> None:
        if texts[self.paths[0]]:
            self._restart(_Running(True, self._before.service), is_protected=True)
            manager.verify(UnitProperties(self.name))
            if self._tries_service:
                self._try_service()
        elif self._was_stopped:
            # With the socket stopped again, a service that ran by itself must do so once more.
            by_itself = bool(self._service and (self._service.active or self._service.enabled))
            rivals = [rival.name for rival in self._rivals() if rival.enabled]
            self._restart(_Running(False, by_itself), is_protected=False, rivals=rivals)
        else:
            self._restart(_Running(True, self._before.service), is_protected=False)

    def restore(self) -> None:
        self._restart(self._before, is_protected=bool(self.in_force[self.paths[0]]))

    def _require_no_rival(self) -> None:
        for rival in self._rivals():
            if rival.active or rival.enabled:
                raise Error(
                    f"{rival.name} conflicts with {self.name}, and would serve in its place, unfiltered; "
                    f"run `alfwrapper protect {rival.name}` instead, or disable that service and enable the socket"
                )

    def _check_move(self, ports: set[int], policy: Policy) -> None:
        """Given a socket, sshd ignores its own Port= and ListenAddress=."""
        if not self._service or self._before.socket:
            return
        pid = int(self._service.value("MainPID"))
        inodes = sockets.open_in(pid) if pid else {}
        now = [entry for entry in diag.listeners((socket.IPPROTO_TCP,)) if entry.inode in inodes]
        instead = f"run `alfwrapper protect {self._service_name}` instead"
        for port in sorted(({entry.port for entry in now} or _configured_sshd_ports()) - ports):
            raise Error(
                f"sshd would leave port {port}, because {self.name} does not listen there; "
                f"{instead}, add ListenStream={port} with `systemctl edit {self.name}`, or add --force"
            )
        everywhere = any(address.host in ("", "::", "0.0.0.0") for address in self._socket.addresses())
        is_narrow = now and all(any(entry.local) for entry in now)
        if (
            everywhere
            and is_narrow
            and not all(part.drops_strangers or part.interfaces for part in map(policy.section, ports))
        ):
            raise Error(
                "sshd listens on some addresses only, and would move to all; "
                f"{instead}, narrow ListenStream= with `systemctl edit {self.name}`, or add --force"
            )

    def plan(self) -> base.Texts:
        """The new rules add to the unit's own."""
        rules, command = self.rule_sections(unit := self._socket.read()), own_command.for_units()
        if lent := [path for path in unit.paths if os.path.basename(path) == f"alfwrapper-{self._service_name}.conf"]:
            fix = f"change them with `alfwrapper protect {self._service_name}`, or undo that first"
            raise Error(f"{lent[0]}: {self.name} has the rules of its service; {fix}")
        service = self._service.read() if self._service else Unit(self._service_name, user=False)
        socket_text = drop_ins.for_socket(command, unit, rules, self._was_stopped)
        unit, policy = self.check_drop_in(unit, socket_text)
        if policy.filter:
            from ...bpf.own_filter import require_trusted

            require_trusted(policy, steering.service_user(unit))
        steering.require_none_in(unit)
        self._require_no_rival()
        addresses = self._socket.addresses()
        ports = {address.port for address in addresses if address.tcp}
        if not self.is_forced and drop_ins.runs_sshd(service):
            self._check_move(ports, policy)
        safety.check_new_filter(policy, lambda session: session.port in ports, self.caution)
        precompile(policy, addresses, is_guarded=bool(self._service))
        # A service of Type=oneshot would wait for a client.
        may_try = bool(self._service) and not self.is_forced
        self._tries_service = may_try and service.last("Service", "Type") != "oneshot"
        future_cgroup.folder_name(self._service_name)  # It refuses a name that has no sure place.
        return dict(zip(self.paths, (socket_text, drop_ins.for_service(unit, service))))

    def change(self, texts: base.Texts) -> None:
        super().change(texts)
        for sibling in self._siblings:
            with suppress(Error):
                if sibling.addresses() and not _is_filtered(sibling):
                    warn(f"{sibling.name} also leads to {self._service_name}, and has no filter; protect it too")
