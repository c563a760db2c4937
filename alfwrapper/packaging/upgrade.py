"""As a program, run after an installation or upgrade: prepares the units that use alfwrapper for their next start."""

import sys

from ..systemd.protect.upgrading import main

if __name__ == "__main__":
    sys.exit(main())
