"""The cache of compiled filters. All tests share it, and compiling is slow, so a test damages only a copy."""

import os
from pathlib import Path
from typing import Callable

from lab import Lab, sh

CACHE = Path("/var/cache/alfwrapper")


def use_a_copy(lab: Lab) -> None:
    sh(f"cp -a {CACHE} {lab.folder}/cache-copy; mount --bind {lab.folder}/cache-copy {CACHE}")
    lab.callback(sh, f"umount {CACHE}")


def remove_what_is_used_by(command: Callable[[], object], cache: Path = CACHE) -> set[Path]:
    """To that command, the cache is then as good as empty. Returns the paths that were removed."""
    for path in cache.iterdir():
        os.utime(path, (0, path.stat().st_mtime))
    command()
    used = {path for path in cache.iterdir() if path.stat().st_atime}
    assert used
    for path in used:
        path.unlink()
    return used
