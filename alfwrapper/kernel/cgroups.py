"""The cgroup v2 hierarchy. A cgroup is given by the path of its folder, and its id is that folder's inode."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ..errors import Error
from .bpf import Descriptor
from .libc import buffer, syscall

_MAGIC = 0x63677270
_NO_V2 = "cgroup v2 is not mounted, and filtering a whole program needs it; mount it on /sys/fs/cgroup"


def _mounts() -> Iterator[tuple[str, str]]:
    """The cgroup at the top of each mount, and where it is mounted."""
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        rows = [line.split() for line in file if " - cgroup2 " in line]
    for row in rows:
        if os.path.exists(f"{row[4]}/cgroup.controllers"):  # Another mount may hide it.
            yield row[3], row[4]


def folder_of(name: str) -> str:
    """From a name as /proc/PID/cgroup and systemd give it."""
    for top, mounted in _mounts():
        if f"{name}/".startswith(f"{top.rstrip('/')}/"):
            return os.path.normpath(f"{mounted}/{name[len(top) :]}")
    raise Error(_NO_V2)


def is_mounted() -> bool:
    return any(_mounts())


def mount_point() -> str:
    return folder_of("/")


def name_of(pid: int) -> str:
    """Empty without cgroup v2, or if the process has ended."""
    with suppress(OSError), open(f"/proc/{pid}/cgroup", errors="surrogateescape") as file:
        return next((line[3:].rstrip("\n") for line in file if line.startswith("0::")), "")
    return ""


def path_of(pid: int) -> str:
    if not (name := name_of(pid)):
        raise Error(_NO_V2)
    return folder_of(name)


def is_cgroup(fd: int) -> bool:
    found = buffer(256)
    syscall("fstatfs", fd, found)
    return int.from_bytes(found.raw[:8], "little") == _MAGIC


def is_below_root(path: str) -> bool:
    """False for the root cgroup, and for a path that is no cgroup."""
    return os.path.exists(f"{path}/cgroup.events")


def open_folder(path: str, may_be_root: bool = False) -> Descriptor:
    """Refuses what is not a cgroup, and the root, whose filter would be the whole machine's."""
    fix = "give the folder of a cgroup v2, such as /sys/fs/cgroup/system.slice/web.service"
    try:
        folder = Descriptor(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        raise Error(f"{path}: {error.strerror}; {fix}") from None
    if not is_cgroup(folder.fd):
        raise Error(f"{path}: not a cgroup v2; {fix}")
    if not (may_be_root or is_below_root(path)):
        cause = "this is the root cgroup, which holds every process of the machine"
        raise Error(f"{path}: {cause}; use `alfwrapper protect --machine`, or {fix}")
    return folder


def exists(path: str, number: int) -> bool:
    """Whether this very cgroup is still there, and not a later one with its name."""
    with suppress(OSError, ValueError):
        return os.stat(path).st_ino == number
    return False


def _subtree(path: str) -> list[str]:
    return [folder for folder, _, _ in os.walk(path)]


def paths_by_id(path: str) -> dict[int, str]:
    """Of a cgroup and all below it."""
    found = {}
    for folder in _subtree(path):
        with suppress(OSError):
            found[os.stat(folder).st_ino] = folder
    return found


def ids(path: str) -> set[int]:
    return set(paths_by_id(path))


def processes(path: str) -> list[int]:
    """In a cgroup and all below it."""
    found: list[int] = []
    for folder in _subtree(path):
        with suppress(OSError), open(f"{folder}/cgroup.procs") as file:
            found += filter(None, map(int, file))  # One in another PID namespace shows as 0.
    return found


def is_populated(path: str) -> bool:
    with suppress(OSError), open(f"{path}/cgroup.events") as file:
        return "populated 1" in file.read()
    return False


def move(pid: int, path: str) -> None:
    with open(f"{path}/cgroup.procs", "w") as file:
        file.write(str(pid))


def remove(path: str) -> None:
    """With all below it. One that still has processes stays."""
    for folder in reversed(_subtree(path)):
        with suppress(OSError):
            os.rmdir(folder)


def probe() -> bool:
    """Whether cgroup v2 is mounted writable."""
    return not os.statvfs(mount_point()).f_flag & os.ST_RDONLY
