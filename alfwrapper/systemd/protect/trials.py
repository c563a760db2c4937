"""The watchdog of a trial that 0.2.0 began names this module. It must still end that trial after an upgrade."""

import os
import sys

from ...files import shipped


def main() -> int:
    os.execv(sys.executable, [*shipped.python("control.protect.trials"), *sys.argv[1:]])
