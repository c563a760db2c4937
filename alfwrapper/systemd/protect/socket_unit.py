"""Puts rules on an installed socket unit, all or nothing."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from ...errors import Error, warn
from ...kernel import diag
from ...operations import lockout
from ...rules import building
from ...rules.model import Policy
from ...systemd.origin import Origin
from .. import checks, manager, own_command, unit_syntax
from ..manager import UnitProperties, systemctl
from ..units import Unit
from . import drop_ins

_LINES_OF_CAUSE = 3


class _State(NamedTuple):
    socket_text: str | None
    service_text: str | None
    socket_runs: bool
    service_runs: bool


class ProtectedSocket:
    """A socket unit and its service."""

    def __init__(self, name: str) -> None:
        if os.geteuid() != 0:
            raise Error("`protect` changes system units; run it as root")
        if not name.endswith(".socket"):
            raise Error(f"{name}: rules go on a socket unit; give {name.rpartition('.')[0]}.socket")
        self._shown = UnitProperties(name)
        self.socket = self._shown.origin().read_unit()
        shown = None if self.socket.accepts else UnitProperties(self.socket.service)
        self._service = shown.origin().read_unit() if shown else Unit(self.socket.service, user=False)
        self._paths = (
            drop_ins.socket_path(self.socket.name),
            drop_ins.service_path(self.socket.name, self._service.name),
        )
        names = [each for each in (shown.triggers if shown else ()) if each.endswith(".socket")]
        self._siblings = [each for each in map(UnitProperties, set(names) - {self.socket.name}) if each.active]
        texts = [drop_ins.read(path) for path in self._paths]
        self._before = _State(texts[0], texts[1], self._shown.active, bool(shown and shown.active))

    def _enter(self, state: _State) -> None:
        units = [self.socket.name] + [self._service.name] * (not self.socket.accepts)
        for path, text in zip(self._paths, state[:2]):
            drop_ins.write(path, text)
        systemctl("daemon-reload")
        # The service's other sockets could start it halfway, and then systemd would not start ours.
        siblings = [sibling.name for sibling in self._siblings]
        systemctl("stop", "--", *units, *siblings)
        with suppress(Error):  # It fails for a unit that is no longer loaded.
            systemctl("reset-failed", "--", *units)
        for unit in units[:1] * state.socket_runs + siblings + units[1:] * state.service_runs:
            systemctl("start", "--", unit)

    def _change(self, state: _State) -> None:
        # Losing the terminal halfway must not leave sshd stopped.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        began = time.time()
        try:
            self._enter(state)
            if state.socket_text:
                manager.verify(UnitProperties(self.socket.name))
        except (Error, OSError) as error:
            said = self._last_words(began)
            cause = f"{self.socket.name} did not come up: {said}" if said else str(error)
            try:
                self._enter(self._before)
            except (Error, OSError) as second:
                raise Error(f"{cause}; the old files are back, but then {second}") from None
            raise Error(f"{cause}; all is back as it was") from None

    def _last_words(self, since: float) -> str:
        """systemctl only says that a job failed. The cause is in what the units' programs wrote."""
        units = [f"_SYSTEMD_UNIT={unit.name}" for unit in (self.socket, self._service)]
        command = ["journalctl", "-q", "-o", "cat", f"--since=@{since:.6f}", "_TRANSPORT=stdout", *units]
        try:
            subprocess.run(["journalctl", "--sync"], capture_output=True)
            lines = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.splitlines()
        except OSError:
            return ""
        ours = [place for place, line in enumerate(lines) if line.startswith("alfwrapper: ")]
        said = lines[ours[-1] :][:_LINES_OF_CAUSE] if ours else lines[-_LINES_OF_CAUSE:]
        return " ".join(" ".join(said).removeprefix("alfwrapper: ").split())

    def _check_move(self, ports: set[int], policy: Policy) -> None:
        """Given a socket, sshd ignores its own Port= and ListenAddress=."""
        session = lockout.session()
        moves = self._before.service_runs and not self._before.socket_runs and drop_ins.runs_sshd(self._service)
        if moves and session and session.port not in ports:
            raise Error(
                f"sshd would leave port {session.port}, which your SSH connection came in on; "
                f"add ListenStream={session.port} with `systemctl edit {self.socket.name}`, or add --force"
            )
        now = [entry for entry in diag.listeners((socket.IPPROTO_TCP,)) if entry.port in ports] if moves else []
        everywhere = any(address.host in ("", "::", "0.0.0.0") for address in self._shown.addresses())
        if (
            everywhere
            and now
            and all(any(entry.local) for entry in now)
            and not (policy.drops_strangers or policy.interfaces)
        ):
            raise Error(
                "sshd listens on some addresses only, and would move to all; "
                f"narrow ListenStream= with `systemctl edit {self.socket.name}`, or add --force"
            )

    def _warn_of_siblings(self) -> None:
        for sibling in self._siblings:
            with suppress(Error):
                sibling.addresses()
                try:
                    manager.verify(sibling)
                except Error:
                    warn(f"{sibling.name} also leads to {self._service.name}, and has no filter; protect it too")

    def protect(self, origin: Origin, force: bool) -> Policy:
        """The new rules replace those of an earlier `protect`, and add to the unit's own."""
        origin.read()
        added = origin.settings()
        command = own_command.for_units()
        was_stopped = (
            drop_ins.WAS_STOPPED in self._before.socket_text
            if self._before.socket_text
            else not self._before.socket_runs
        )
        socket_text = drop_ins.for_socket(command, added, was_stopped)

        # Judge what the hook will read, with the other drop-ins before and after ours.
        ours, unit = self._paths[0], self.socket
        lines = [line for line in unit.lines if line.path != ours] + unit_syntax.parse(socket_text, ours)
        unit.lines = sorted(lines, key=lambda line: "" if line.path == unit.paths[0] else os.path.basename(line.path))
        later = unit.lines[max(place for place, line in enumerate(unit.lines) if line.path == ours) :]
        for line in later:
            if line.section == unit_syntax.SECTION and not line.value and line.key in (each.key for each in added):
                raise Error(f"{line.place}: this would clear the new {line.key}= rules; remove the line")
        policy = building.build(unit.settings(), False, "no rules; give some, like --allow localhost")
        checks.require_enforced(unit)
        for warning in policy.warnings:
            warn(warning)
        ports = {address.port for address in self._shown.addresses() if address.tcp}
        if not force:
            self._check_move(ports, policy)
            lockout.check_socket(policy, ports)
        service_text = drop_ins.for_service(command, unit, self._service)
        self._change(_State(socket_text, service_text, True, self._before.service_runs))
        self._warn_of_siblings()
        return policy

    def undo(self) -> None:
        before = self._before
        if before.socket_text is None and before.service_text is None:
            raise Error(f"{self.socket.name} has no drop-in from `protect`; there is nothing to undo")
        was_stopped = drop_ins.WAS_STOPPED in (before.socket_text or "")
        # With the socket stopped again, a service that ran by itself must do so once more.
        by_itself = was_stopped and not self.socket.accepts and self._is_enabled()
        self._change(_State(None, None, not was_stopped, before.service_runs or by_itself))

    def _is_enabled(self) -> bool:
        return systemctl("show", "--value", "-p", "UnitFileState", "--", self._service.name).strip() == "enabled"
