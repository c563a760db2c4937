"""As a program: puts the machine's filter on a leaf cgroup, where it governs a test's own processes and no others.

Usage: on_a_leaf.py CGROUP RULES_FILE. Only a guest may have that filter on its root cgroup.
"""

import sys

from alfwrapper.control.apply import Caution
from alfwrapper.control.new_rules import set_rules
from alfwrapper.enforce.stored import last_good
from alfwrapper.enforce.targets.base import Job
from alfwrapper.enforce.targets.machine import NAME, Machine
from alfwrapper.errors import Error
from alfwrapper.kernel import cgroups
from alfwrapper.systemd.origin import KEPT_FILE, MACHINE, Origin

if __name__ == "__main__":
    leaf, path = sys.argv[1:]
    assert cgroups.is_below_root(leaf)
    origin = Origin([(MACHINE, ""), (KEPT_FILE, path)])
    try:
        set_rules(Job(last_good.read(origin, ""), origin, NAME), [Machine(leaf)], Caution.TYPED, remember=False)
    except Error as error:
        sys.exit(str(error))
