"""Closes the machine, now and from its next boot."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ...containers.rules import IMPLIED
from ...enforce import metadata, openings
from ...enforce.stored import last_good
from ...enforce.targets import machine
from ...enforce.targets.base import Job, RunningFilter
from ...errors import Error, collected_warnings, warn
from ...kernel import cgroups, sockets
from ...rules import building
from ...rules.model import Policy
from ...systemd import machine_unit
from ...systemd.manager import systemctl
from .. import logins, safety
from ..containers import switching
from ..guard_and_detach import detach
from ..hooks.boot import ORIGIN
from ..new_rules import precompile, set_rules
from . import base, companion_unit
from .kept_file import ProtectedFile


def _is_only_closed(known: metadata.Metadata) -> bool:
    """A container without rules gets a filter from the closed machine."""
    return bool(known.origin.container) and all(each.place == IMPLIED for each in known.reading.settings)


def _start_at_boot(is_unit_new: bool = True) -> None:
    """Starting it now shows that it can run. Enabling it also reloads systemd, which is slow."""
    if is_unit_new or not os.path.exists(machine_unit.LINK):
        systemctl("enable", machine_unit.NAME)
    systemctl("start", machine_unit.NAME)
    if machine_unit.is_turned_off():
        warn(f"the machine will be open after a reboot, for as long as the kernel has the option {machine_unit.OFF}")


@contextmanager
def confirming() -> Iterator[None]:
    """The block makes the trial's file the permanent one."""
    for each in machine.filters():
        logins.require_lasting(metadata.read(each.loaded), openings.planned())
    yield
    _start_at_boot()


class ProtectedMachine(ProtectedFile):
    def __init__(self) -> None:
        super().__init__(machine.NAME)
        self._stays_on = machine_unit.is_enabled()  # A deleted file must not open the machine.

    def has_all_filters(self, filters: list[RunningFilter]) -> bool:
        is_whole = bool(filters) and machine.watches_tunnels() and machine_unit.is_enabled()
        return is_whole and switching.is_on()

    def _check(self, policy: Policy) -> None:
        for each in (running := machine.filters()):
            safety.check_new_table(policy, each, self.caution)
        if self.is_forced:
            return
        opened = openings.planned()
        if not running:
            logins.check_machine(policy, None, opened)
        if not self.is_trial:
            logins.require_lasting(policy, opened)

    def plan(self) -> base.Texts:
        cgroups.mount_point()  # It refuses a machine without cgroup v2.
        machine_unit.require_unmasked()
        if not sockets.is_in_first_namespace():
            raise Error("this shell has a network namespace of its own; close the machine from the host's")
        text, settings = self.new_file()
        policy = self.policy = base.judged(lambda: building.build(settings, False, "", machine=True), self.name)
        self._check(policy)
        precompile(policy, ["cgroup"])
        return {self.paths[0]: text}

    def _take_off(self) -> None:
        if machine_unit.is_enabled():
            systemctl("disable", "--now", machine_unit.NAME)
        detach(machine.filters)

    def _put_on(self) -> None:
        with collected_warnings():  # New rules have been judged, and going back must forgive as a boot does.
            job = Job(last_good.read(ORIGIN, self.name), ORIGIN, self.name)
        is_unit_new = companion_unit.provide_units(machine_unit.NAME)
        set_rules(job, [machine.Machine(cgroups.mount_point())], self.caution, remember=False)
        if not self.is_trial:
            _start_at_boot(is_unit_new)

    def activate(self, texts: base.Texts) -> None:
        if texts[self.paths[0]] is None and not self._stays_on:
            self._take_off()
            problems = switching.refresh()
        else:
            self._put_on()
            left_out = switching.obstacles()
            problems = [*left_out.values(), *switching.turn_on(left_out)]
        for problem in problems:
            warn(problem)

    @property
    def has_files(self) -> bool:
        """The filter stays when its file is deleted."""
        return super().has_files or machine_unit.is_enabled() or bool(machine.filters())

    def report(self) -> list[str]:
        if self.policy and self.policy.dry_run:
            return ["This is a dry run. `alfwrapper status machine` shows what would have been dropped."]
        openers = openings.openers(openings.planned())
        names = sorted({each.label.name for each in openers if not _is_only_closed(metadata.read(each))})
        return [f"Ports are closed but for these rules, and for those of: {' '.join(names)}"] if names else []

    def undo(self) -> None:
        if not machine.filters() and machine.is_on():
            raise Error("the machine's filter is for another network namespace; run this there")
        self._stays_on = False
        super().undo()
