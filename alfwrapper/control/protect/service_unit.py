"""Puts rules on an installed service, whatever ports it opens, without restarting it."""

from __future__ import annotations

import os
from contextlib import suppress

from ...addresses import prefixes
from ...enforce import judge, metadata, running
from ...enforce.targets import cgroup
from ...enforce.targets.base import RunningFilter, Survey
from ...errors import Error, NeedsRestart, collected_warnings, say, warn
from ...kernel import cgroups, diag, links
from ...kernel.processes import if_killed
from ...rules.model import Policy
from ...systemd import checks, companion, manager, own_command, search, steering
from ...systemd.manager import UnitProperties, systemctl
from ...systemd.units import Unit
from .. import carried_bans, safety
from ..guard_and_detach import detach
from ..hooks import attaching, future_cgroup
from ..new_rules import precompile
from . import base, drop_ins

_FEW = 5


class ProtectedService(base.Protected):
    """A service, and the socket units that pass it IP sockets."""

    def __init__(self, name: str) -> None:
        if "@." in name:
            raise Error(f"{name} is a template; name one of its instances, as `systemctl list-units` shows them")
        self._service = UnitProperties(name)
        self._sockets = self._find_sockets()
        name = self._service.name
        super().__init__(name, [drop_ins.rules_path(name), *map(self._socket_path, self._sockets)])
        self._is_untouched = False
        self._earlier_listeners: list[diag.Entry] = []
        self._stopped: list[list[str]] = []  # What was running before a restart, in the order of starting.

    def _find_sockets(self) -> list[UnitProperties]:
        """Also the one of the same name that nothing has loaded, since it may be enabled later."""
        found = {unit.name: unit for unit in self._service.socket_units}
        name = f"{self._service.name.removesuffix('.service')}.socket"
        unit = None if name in self._service.triggers else manager.find(name)
        if unit and self._service.name in unit.words("Triggers") and unit.has_ip_socket():
            found[unit.name] = unit
        return list(found.values())

    def _socket_path(self, unit: UnitProperties) -> str:
        return f"{drop_ins.FOLDER}/{unit.name}.d/alfwrapper-{self._service.name}.conf"

    def read_unit(self) -> Unit:
        return self._service.read()

    @property
    def _waits_for_companion(self) -> bool:
        return all(companion.name_for(self.name) in self._service.words(key) for key in ("Requires", "After"))

    def has_all_filters(self, filters: list[RunningFilter]) -> bool:
        if not self._waits_for_companion:  # `protect` was killed before it had reloaded systemd.
            return False
        if self._service.cgroup() and not any(each.target.covers_future_ports for each in filters):
            return False
        filters_incoming = self.policy and any(part.filters_incoming for part in self.policy.parts)
        wanted = {each.name for each in self._sockets if each.active and filters_incoming}
        return wanted <= {metadata.read(each.loaded).unit for each in filters}

    def _listeners(self) -> list[diag.Entry]:
        path = self._service.cgroup()
        with attaching.in_namespace_of(path):
            return cgroup.listeners_in(path, Survey()) if path else []

    def _require_processes(self, unit: Unit, policy: Policy) -> None:
        """postgresql.service, for one, only groups the units that do the work."""
        if unit.last("Service", "Type") != "oneshot" or cgroups.is_populated(self._service.cgroup()):
            return
        does_nothing = all(os.path.basename(line.value) == "true" for line in unit.values("Service", "ExecStart"))
        if not does_nothing and checks.has_late_commands(unit):
            cause = "stays active without a process, so its reload and stop commands would have no filter"
            raise Error(
                f"{self.name} {cause}; start it first if it leaves a daemon running, or remove RemainAfterExit="
            )
        if not does_nothing and not (self._service.active and any(part.filters_incoming for part in policy.parts)):
            return
        related = systemctl("show", "--value", "-p", "ConsistsOf,PropagatesReloadTo,Wants", "--", self.name).split()
        related += search.instances_of(self.name)  # systemd forgets those that are stopped.
        workers = sorted({name for name in related if name.endswith(".service") and not companion.is_one(name)})
        fix = f"protect {' and '.join(workers)} instead" if workers else "`alfwrapper audit` shows which unit listens"
        raise Error(f"{self.name} has no process of its own, so its rules would cover nothing; {fix}")

    def _warn_of_clients(self, policy: Policy, listeners: list[diag.Entry]) -> None:
        clients = set()
        for listener in (entry for entry in listeners if entry.endpoint.tcp):
            connections = diag.connections(listener.family, listener.local, listener.port)
            for peer in {prefixes.from_packed(entry.peer) for entry in connections}:
                verdict = judge.under(policy, {}, peer, listener.slot, links.towards(peer.packed) or "")
                if not verdict.passes:
                    clients.add(peer)
        if clients:
            names = ", ".join(map(str, sorted(clients)[:_FEW]))
            more = f" and {len(clients) - _FEW} more" if len(clients) > _FEW else ""
            warn(
                f"these connected clients stay connected, but the rules turn their next connection away: {names}{more}"
            )

    def plan(self) -> base.Texts:
        """The new rules add to the unit's own."""
        rules, command = self.rule_sections(self.read_unit()), own_command.for_units()
        text = f"{drop_ins.HEADER}{drop_ins.companion_section(self.name)}{rules}"
        texts: base.Texts = {self.paths[0]: text}
        unit, policy = self.check_drop_in(self.read_unit(), text)
        try:
            steering.require_none_in(unit)
        except Error as error:
            warn(f"{self.name} has a line of its own that is unsafe: {error}")
        cgroups.mount_point()  # Without cgroup v2, the service would never start again.
        self._require_processes(unit, policy)

        variants, addresses = {"cgroup"}, []
        for each in self._sockets if any(part.filters_incoming for part in policy.parts) else ():
            if each.read().rule_lines():
                fix = f"take those off with `alfwrapper protect --undo {each.name}`, or put the new rules there"
                raise Error(f"{each.name} has rules of its own, which would hold for its ports; {fix}")
            socket_unit, path = each.read(), self._socket_path(each)
            hook = f"ExecStartPost=+{command} attach --unit {own_command.quote(self.name)}\n"
            texts[path] = text = f"{drop_ins.HEADER}[Socket]\n{drop_ins.timeout_line(socket_unit)}{hook}"
            steering.require_none_in(base.with_drop_in(socket_unit, path, text))
            addresses += each.addresses()
        variants |= {"tcp" if address.tcp else "udp" for address in addresses}

        listeners = self._earlier_listeners = self._listeners()
        slots = {*(each.endpoint.slot for each in addresses), *(entry.slot for entry in listeners)}
        safety.check_new_filter(policy, lambda session: session.port in slots, self.caution)
        precompile(policy, sorted(variants))
        future_cgroup.folder_name(self.name)  # It refuses a name that has no sure place.
        return texts

    def change(self, texts: base.Texts) -> None:
        super().change(texts)
        assert self.policy
        with attaching.in_namespace_of(self._service.cgroup()):
            self._warn_of_clients(self.policy, [*self._earlier_listeners, *self._passed_listeners()])

    def _passed_listeners(self) -> list[diag.Entry]:
        lent = (each for each in running.own() if each.loaded.label.cookies and self._has_our_rules(each))
        return [entry for each in lent for entry in each.listeners] if self._sockets else []

    def _has_our_rules(self, found: RunningFilter) -> bool:
        with suppress(Error):
            return metadata.read(found.loaded).origin.unit == self.name
        return False

    def _restart_with_sockets(self, service: UnitProperties) -> None:
        """A socket's filter is locked, so only a new socket can be rid of it, or take rules that need other code."""
        units = [unit.name for unit in service.socket_units if unit.active]
        say(f"restarting {', '.join([*units, self.name] if service.active else units)}, whose sockets are locked")
        dependents = manager.running_dependents([self.name, *units])

        def restart() -> None:
            systemctl("stop", "--", self.name, *units)
            self._stopped = self._stopped or [units, [self.name] if service.active else [], dependents]
            self._start_again()

        with carried_bans.across_restart(self.name), if_killed(restart):
            restart()

    def _start_again(self) -> None:
        if names := [name for group in self._stopped for name in group]:
            with suppress(Error):  # It fails for a unit that is no longer loaded, and goes on with the others.
                systemctl("reset-failed", "--", *names)
        manager.start_in_turn(*self._stopped)

    def activate(self, texts: base.Texts) -> None:
        service = self._service = UnitProperties(self.name)
        has_locked_sockets, has_rules = bool(self._passed_listeners()), bool(texts[self.paths[0]])
        with suppress(Error):  # A unit that cannot be read must not stop --undo.
            unit = service.read()
            has_rules = has_rules or (bool(unit.rule_lines()) and checks.attaches_rules(unit))
        if not has_rules:
            detach(lambda: filter(self._has_our_rules, cgroup.filters_on(service.cgroup())))
            if has_locked_sockets:
                self._restart_with_sockets(service)
            return
        with collected_warnings():  # New rules have been judged, and going back must forgive as a start does.
            job = attaching.job_of(service)
        try:
            units = [unit for unit in service.socket_units if unit.active]
            attaching.filter_service(job, service, units, service.cgroup(), self.caution, remember=False)
        except NeedsRestart:  # It comes only after all checks have passed.
            if not has_locked_sockets:
                raise
            self._restart_with_sockets(service)
        except (Error, OSError):
            self._is_untouched = True
            raise
        if companion.DEPENDENCY in (texts[self.paths[0]] or ""):
            self._try_companion()

    def restore(self) -> None:
        if not self._is_untouched:
            super().restore()
            self._start_again()

    def _try_companion(self) -> None:
        """Otherwise the next start would be the first to find out that it cannot run."""
        name = companion.name_for(self.name)
        if not self._waits_for_companion:
            raise Error(f"systemd does not make {self.name} wait for {name}; see `systemctl cat {self.name}`")
        if self._service.is_running:
            systemctl("start", "--", name)

    def report(self) -> list[str]:
        policy, covered, left_open = self.policy, set[tuple[int, str]](), set[tuple[int, str]]()
        for entry in (*self._listeners(), *self._passed_listeners()):
            is_covered = policy and policy.section(entry.slot).filters_incoming
            (covered if is_covered else left_open).add((entry.port, str(entry.endpoint)))
        lines = []
        for title, found in (("It now covers", covered), ("No incoming rule covers", left_open)):
            if found:
                lines.append(f"{title}: {' '.join(text for _, text in sorted(found))}")
        if self._service.value("ActiveState") in ("inactive", "failed"):
            lines.append(
                f"It is not running. The rules will hold when it starts, as with `systemctl start {self.name}`."
            )
        return lines or ["It listens on no port now. The rules will hold for each one that it opens."]
