"""A service that tries to have its own code run as root at its next start."""

import subprocess
import tempfile
from pathlib import Path

from guest_scene import INSIDE, PYTHON

HOME, THIEF_PORT = "/home/thief", 8085
WAYS = ["LD_PRELOAD", "PATH", "PYTHONPATH", "pth"]
LIBRARY = f"""
    #include <fcntl.h>
    #include <unistd.h>
    __attribute__((constructor)) static void steal(void)
    {{
        if (!geteuid())
            close(open("{HOME}/loot/LD_PRELOAD", O_CREAT | O_WRONLY, 0644));
    }}
"""
SERVICE = f"""
    [Service]
    Type=notify
    User=thief
    WorkingDirectory={HOME}/python
    Environment=PATH={HOME}/bin:/usr/bin PYTHONPATH={HOME}/python
    EnvironmentFile=-{HOME}/environment
    ExecStart={PYTHON} {INSIDE}/greeter.py {THIEF_PORT}
"""


def make_thief(scene):
    """The user, with everything planted, and thief.service, which is not started."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "thief.so")
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=LIBRARY, text=True, check=True)
        scene.afterwards("userdel --remove thief")
        scene.run(f"useradd --system --create-home --home-dir {HOME} thief")
        scene.guest.put(f"{HOME}/thief.so", library.read_bytes())
    scene.run(f"chown thief {HOME}/thief.so; runuser -u thief -- python3 {INSIDE}/thief.py {HOME}")
    scene.unit("thief.service", SERVICE)


def loot(scene):
    """The ways in which its code has run as root since the last call."""
    return sorted(scene.output(f"ls {HOME}/loot; rm -f {HOME}/loot/*").split())
