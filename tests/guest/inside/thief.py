"""Usage: thief.py HOME  As a service's own user, plants code wherever a start might pick it up as root.

Whatever runs as root leaves a file in HOME/loot, named after the way that it came.
"""

import os
import site
import sys
from pathlib import Path

home = Path(sys.argv[1])
(home / "loot").mkdir(exist_ok=True)


def plant(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def python(way):
    return f"import os; os.geteuid() or open('{home}/loot/{way}', 'w').close()\n"


plant(Path(site.getusersitepackages(), "thief.pth"), python("pth"))
plant(home / "python/sitecustomize.py", python("PYTHONPATH"))
for name in ("systemctl", "systemd-run", "env", "python3"):
    plant(home / "bin" / name, f'#!/bin/sh\n[ -O / ] && : >{home}/loot/PATH\nexec /usr/bin/{name} "$@"\n')
plant(home / "environment", f"LD_PRELOAD={home}/thief.so\n" if (home / "thief.so").exists() else "")
os.sync()
