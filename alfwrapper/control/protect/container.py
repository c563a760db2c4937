"""Gives one container rules by its name, or turns on the rules in all containers' labels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ...containers import rules
from ...containers.model import Container, Inspected
from ...containers.source import Source
from ...enforce.targets import cgroup
from ...enforce.targets.base import RunningFilter
from ...errors import Error, collected_warnings
from ...kernel import cgroups, privileges
from ...rules import building
from ...rules.model import Setting
from ...systemd import kept_files
from ..containers import filtering, runtimes, switching
from ..hooks import boot
from ..new_rules import precompile
from . import base, edit_checks, in_force, target_names
from .base import Protected, Texts
from .editing import How
from .kept_file import ProtectedFile

_SHORT_ID = 12


def _require_a_runtime(left_out: dict[str, str]) -> None:
    """With none at all, the rules wait for the first that is installed."""
    cgroups.mount_point()  # It refuses a machine without cgroup v2.
    if left_out and all(runtime.name in left_out for runtime in runtimes.present(may_start=True)):
        raise Error("; and ".join(left_out.values()))


class ProtectedContainer(ProtectedFile):
    """Docker and Podman may each have a container of its name, and both then get the rules."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._short = name.removeprefix(target_names.CONTAINER)
        self._left_out: dict[str, str] = {}
        self._is_first = False  # It turns the hooks on, so the other containers need a look too.
        self._warnings: list[str] = []

    def _look(self, may_start: bool) -> Iterator[Inspected]:
        for runtime in runtimes.present(may_start):
            if (found := runtime.by_name(self._short)) and found.container.name == self._short:
                yield found
            elif found and len(self._short) >= _SHORT_ID and may_start:
                raise Error(f"{self._short} is an ID, which a container loses; give its name, {found.container.name}")

    @cached_property
    def _found(self) -> list[Inspected]:
        return list(self._look(may_start=True))

    def rules_in_force(self) -> list[Setting]:
        """Those of its labels are not among them, since `protect` does not change those."""
        filters = in_force.filters(self.name) if self.has_files else []
        for each in filters if not all(map(in_force.is_up_to_date, filters)) else ():
            if each.cgroup:
                return in_force.written_settings(each)
        return self.written_rules()

    def has_all_filters(self, filters: list[RunningFilter]) -> bool:
        is_on = all(switching.is_on(each.container.runtime) for each in self._found) and switching.is_on()
        return is_on and all(map(filtering.is_in_line, self._found))

    def _check(self, container: Container, settings: list[Setting]) -> None:
        if container.runtime in self._left_out:
            raise Error(f"the container {self._short} cannot be filtered: {self._left_out[container.runtime]}")
        if container.labels and not self.has_files and self.edit.how in (How.ADD, How.REMOVE):
            fix = "edit those, or give all of its rules here without --add or --remove"
            raise Error(f"the rules of the container {self._short} are in its labels; {fix}")
        try:
            inside = Source(container, filtering.is_machine_closed()).settings(settings)
            rules.outer(container, inside)
        except Error as error:
            raise Error(f"the container {self._short}: {error}") from None

    def _require_no_pod(self) -> None:
        for runtime in runtimes.present(may_start=False):
            if (members := runtime.pod_members(self._short)) is not None:
                fix = f"protect each of its containers instead{': ' if members else ''}{' '.join(members)}"
                raise Error(f"{self._short} stands for a pod, and its rules would cover none of the pod's ports; {fix}")

    def _check_absent(self) -> None:
        for user, _ in (each for each in runtimes.rootless() if each[1] == self._short):
            fix = "run it as root, or keep its ports closed with `alfwrapper protect --machine`"
            raise Error(f"{self._short} is a rootless container of {privileges.user_name(user)}; {fix}")
        _require_a_runtime(self._left_out)

    def plan(self) -> Texts:
        # Podman is slow to tell its settings, and each of its containers tells those that it has.
        unasked = ["podman"] if self._found and switching.is_on("podman") else []
        self._left_out = switching.obstacles(may_start=True, unasked=unasked)
        text, settings = self.new_file()
        # An error is to quote the flag that was typed, and not a line that is not written yet.
        typed = {each[:2]: each.place for each in self.edit.settings}
        for found in self._found:
            self._check(found.container, [each._replace(place=typed.get(each[:2], each.place)) for each in settings])
        if all(each.is_infra for each in self._found):
            self._require_no_pod()
        if not self._found:
            self._check_absent()
        policy = self.policy = base.judged(lambda: building.build(settings, False, edit_checks.NO_RULES), self.name)
        cgroup.require_supported(policy)
        precompile(policy, ["cgroup"])
        return {self.paths[0]: text}

    def activate(self, texts: Texts) -> None:
        """This container is first, so that its failure is an error, and another's only a warning."""
        if self.policy:
            self._is_first = switching.prepare(self._left_out)
        for found in self._look(may_start=False):  # It may have started meanwhile.
            if switching.is_on(found.container.runtime):
                with collected_warnings():  # The rules have been judged.
                    switching.put_on(found, self.caution)
        self._warnings = switching.refresh() if self._is_first else []

    def restore(self) -> None:
        self.policy = None
        try:
            super().restore()
        except filtering.Unenforceable:  # Broken labels may be why it was given rules.
            switching.refresh()

    def report(self) -> list[str]:
        absent = f"Root has no container {self._short} yet. The rules hold from its first start, unless it is rootless."
        lines = [] if self._found else [absent]
        for container, pid, *_ in self._found:
            lines += [f"Published: {port}" for port in container.entrances] if pid else ["It is not running."]
            lines += ["These rules replace those in its labels."] if container.labels else []
        return [*lines, *(f"Not filtered: {problem}" for problem in self._warnings)]


class ProtectedContainers(Protected):
    """It has no file of rules. Running it again brings every running container in line with its own."""

    def __init__(self) -> None:
        super().__init__(target_names.CONTAINERS, [])
        self._left_out: dict[str, str] = {}

    @property
    def has_files(self) -> bool:
        return switching.is_on() or super().has_files

    def written_rules(self) -> list[Setting]:
        return []

    def rules_in_force(self) -> list[Setting]:
        return []

    def is_up_to_date(self, planned: Texts) -> bool:
        return switching.is_in_line(self._left_out)

    def plan(self) -> Texts:
        self._left_out = switching.obstacles(may_start=True)
        _require_a_runtime(self._left_out)
        if self.is_trial and not switching.is_in_line(self._left_out):
            raise Error("labels cannot be put on trial; first run `alfwrapper protect --containers` without --try")
        return {}

    def change(self, texts: Texts) -> None:
        if problems := switching.turn_on(self._left_out):
            raise Error(f"labels are enforced from now on, but not for {'; nor for '.join(problems)}")

    def report(self) -> list[str]:
        return [f"Not filtered: {cause}" for cause in self._left_out.values()]

    def undo(self) -> None:
        if not self.has_files:
            raise Error("the labels of containers are not enforced, so there is nothing to undo")
        for name in [*([target_names.MACHINE] if boot.is_wanted() else []), *kept_files.targets()]:
            typed = target_names.as_typed(name)
            raise Error(f"the rules of {name} depend on this; first run `alfwrapper protect --undo {typed}`")
        base.ignore_hangups()
        if problems := switching.turn_off():
            raise Error(f"labels are no longer enforced, but a filter stays on {'; and on '.join(problems)}")
