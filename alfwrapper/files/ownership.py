"""Who can change what a path leads to. Root asks before it runs, trusts or opens what is there."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..errors import Error

SEVERAL = -1  # In place of a user's id: a group, the users in an access control list, or everyone.
_MAX_PATH, _MAX_LINKS = 8192, 40  # The kernel follows no path beyond these, even from a deep working directory.


class Writer(NamedTuple):
    path: str
    uid: int


def _way_down(
    path: str, seen: set[tuple[str, bool]], is_passed: bool = False, links: int = 0
) -> Iterator[tuple[str, bool]]:
    """Every file and folder that decides what a path leads to, from the top.

    With each comes whether the way only passes through it, to an entry that exists.
    """
    steps = []
    while path and (path, is_passed) not in seen and len(path) < _MAX_PATH:
        seen.add((path, is_passed))
        steps.append((path, is_passed))
        path, is_passed = os.path.dirname(path.rstrip("/")), os.path.lexists(path)
    for step, is_passed in reversed(steps):
        yield step, is_passed
        if os.path.islink(step) and links < _MAX_LINKS:
            target = os.path.join(os.path.realpath(os.path.dirname(step)), os.readlink(step))
            yield from _way_down(target, seen, is_passed, links + 1)


def _has_access_list(path: str) -> bool:
    with suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _is_private_group(found: os.stat_result) -> bool:
    """Whether a file's group is its owner's own, which has no other member."""
    import grp
    import pwd

    with suppress(KeyError):
        group = grp.getgrgid(found.st_gid)
        return group.gr_name == pwd.getpwuid(found.st_uid).pw_name and not group.gr_mem
    return False


def _is_shared(path: str, found: os.stat_result) -> bool:
    if found.st_mode & stat.S_IWOTH:
        return True
    if not found.st_mode & stat.S_IWGRP:
        return False
    return _has_access_list(path) or not (found.st_gid == 0 or _is_private_group(found))


def writers(*paths: str) -> Iterator[Writer]:
    """Each step on the way to these paths that a user other than root can change. The paths need not exist."""
    seen: set[tuple[str, bool]] = set()
    for path in paths:
        for step, is_passed in _way_down(path if os.path.isabs(path) else os.path.join(os.getcwd(), path), seen):
            try:
                found = os.lstat(step)
            except OSError:
                continue
            # In a sticky folder, such as /tmp, nobody can replace another's entry. A link's mode means nothing.
            is_fixed = stat.S_ISLNK(found.st_mode) or (is_passed and found.st_mode & stat.S_ISVTX)
            if not is_fixed and _is_shared(step, found):
                yield Writer(step, SEVERAL)
            elif found.st_uid != 0:
                yield Writer(step, found.st_uid)


def require_roots(path: str) -> str:
    """For root's own state, which it believes and overwrites. Returns the path. Other users' state is their affair."""
    if os.geteuid() == 0 and (writer := next(writers(path), None)):
        fix = "move it away, and let no unit with User= name alfwrapper in StateDirectory= or RuntimeDirectory="
        raise Error(f"{writer.path}: a user can write this, so root does not keep its state there; {fix}")
    return path


def _is_public(path: str) -> bool:
    folders = (step for step, is_passed in _way_down(path, set()) if is_passed)
    return bool(os.stat(path).st_mode & stat.S_IROTH) and all(os.stat(each).st_mode & stat.S_IXOTH for each in folders)


def opener(path: str, flags: int) -> int:
    """For open(), to read a file that rules name. It never waits for a pipe's writer.

    A user who can change the way to the file could point it at a secret, which an error would then quote, or at a
    device. So for root, a way that enters a user's folder must end in it, or at a file which that user can read.
    """
    flags |= getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0)
    if not hasattr(os, "O_PATH") or os.geteuid() != 0 or not (writer := next(writers(path), None)):
        return os.open(path, flags)
    handle = os.open(path, os.O_PATH)  # This holds on to the file without opening it.
    try:
        found, target = os.fstat(handle), os.readlink(held := f"/proc/self/fd/{handle}")
        folder, name = os.path.split(writer.path)
        entrance = os.path.normpath(os.path.join(os.path.realpath(folder), name))
        is_inside = f"{target}/".startswith(entrance.rstrip("/") + "/")
        is_harmless = stat.S_ISREG(found.st_mode) or target == os.devnull
        if not (is_inside or found.st_uid == writer.uid or (is_harmless and _is_public(target))):
            raise OSError(errno.EACCES, f"a user can write {writer.path}, and a link there leads to {target}")
        return os.open(held, flags)
    finally:
        os.close(handle)
