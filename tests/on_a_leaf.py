"""As a program: puts the machine's filter on a leaf cgroup, where it governs a test's own processes and no others.

Usage: on_a_leaf.py CGROUP RULES_FILE CAUTION. Only a guest may have that filter on its root cgroup.
"""

import sys

from alfwrapper.control.apply import Caution
from alfwrapper.control.hooks.boot import close_machine
from alfwrapper.errors import Error
from alfwrapper.kernel import cgroups
from alfwrapper.systemd.origin import KEPT_FILE, MACHINE, Origin

if __name__ == "__main__":
    leaf, path, caution = sys.argv[1:]
    assert cgroups.is_below_root(leaf)
    origin = Origin([(MACHINE, ""), (KEPT_FILE, path)])
    try:
        close_machine(Caution[caution], origin, leaf)
    except Error as error:
        sys.exit(str(error))
