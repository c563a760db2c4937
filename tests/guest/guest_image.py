"""The guests' files and their emulator, built once and cached under a hash of their recipe.

As a program, it builds them ahead.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITES = {12: "bookworm", 13: "trixie"}
GUESTS = {"debian12": 12, "debian13": 13}


class GuestError(Exception):
    """A guest could not be made, or did not do what it was asked."""


def require(program, package):
    if shutil.which(program) is None:
        raise GuestError(f"the guest tests need {program}: apt-get install {package}")


def run_on_host(*command):
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, umask=0o022
    )
    if result.returncode != 0:
        raise GuestError(f"{command[0]} exited with {result.returncode}:\n{result.stdout[-6000:]}")


def cached_image(release):
    """Return the directory that holds this release's vmlinuz and root/."""
    return _cached(f"debian{release}", SUITES[release], HERE / "build-image", HERE / "guest_agent.py")


def emulator():
    """Return the path of Debian 13's QEMU, which runs these tests about a tenth faster than Debian 12's."""
    return _cached("qemu", SUITES[13], HERE / "build-emulator") / "qemu"


def cache_folder():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "alfwrapper-tests")
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def _cached(name, suite, script, *inputs):
    """Return the directory that the script makes, and run it if there is none."""
    cache = cache_folder()
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (script, *inputs))).hexdigest()
    image = cache / f"{name}-{digest[:16]}"
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            _build(script, suite, image)
    return image


def _build(script, suite, image):
    require("mmdebstrap", "mmdebstrap")
    if os.geteuid() != 0:
        raise GuestError("building a guest image needs root")
    partial = Path(tempfile.mkdtemp(prefix="partial-", dir=image.parent))
    try:
        # In a mount namespace of its own, an interrupted build leaves no /dev mounted in the tree that is removed.
        run_on_host("unshare", "--mount", script, suite, partial)
        partial.rename(image)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


if __name__ == "__main__":
    emulator()
    for each in SUITES:
        cached_image(each)
