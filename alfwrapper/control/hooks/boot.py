"""Closes the machine at boot."""

from __future__ import annotations

from ...enforce.stored import last_good
from ...enforce.targets.base import Job
from ...enforce.targets.machine import NAME, Machine
from ...errors import Error, warn
from ...kernel import cgroups
from ...systemd import kept_files, machine_unit
from ...systemd.origin import KEPT_FILE, MACHINE, Origin
from ..apply import Caution
from ..new_rules import set_rules

ORIGIN = Origin([(MACHINE, ""), (KEPT_FILE, kept_files.MACHINE_FILE)], "/")


def is_wanted() -> bool:
    return machine_unit.is_enabled() or kept_files.exists(kept_files.MACHINE_FILE)


def close_machine(caution: Caution, origin: Origin = ORIGIN, cgroup: str = "") -> None:
    """Broken rules give way to those that were last in force. If those are lost too, there are none."""
    is_starting, remember = caution is Caution.STARTING, True
    try:
        policy = last_good.read(origin, NAME if is_starting else "")
    except Error as error:
        if not is_starting:
            raise
        policy, remember = origin.read(earlier=[]), False
        policy.files.problems.append(problem := f"started with no rules, so no port is opened by number: {error}")
        warn(problem)
    site = Machine(cgroup or cgroups.mount_point(), stays_on=is_starting)
    set_rules(Job(policy, origin, NAME), [site], caution, remember=remember)
