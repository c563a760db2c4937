"""Capabilities and users."""

from __future__ import annotations

import os
import pwd
import struct

from ..errors import Error
from .libc import buffer, syscall

NET_BIND_SERVICE, NET_ADMIN, SYS_PTRACE, SYS_ADMIN, PERFMON, BPF = (1 << bit for bit in (10, 12, 19, 21, 38, 39))
_HEADER = struct.pack("=Ii", 0x20080522, 0)
_SET_DUMPABLE, _SET_KEEPCAPS = 4, 8


def capabilities() -> tuple[int, int, int]:
    """Effective, permitted and inheritable."""
    data = buffer(24)
    syscall("capget", buffer(_HEADER), data)
    words = struct.unpack("=6I", data.raw)
    return words[0] | words[3] << 32, words[1] | words[4] << 32, words[2] | words[5] << 32


def set_capabilities(effective: int, permitted: int, inheritable: int) -> None:
    """The kernel lowers the ambient set to what is both permitted and inheritable."""
    sets = (effective, permitted, inheritable)
    data = struct.pack("=6I", *(s & 0xFFFFFFFF for s in sets), *(s >> 32 for s in sets))
    syscall("capset", buffer(_HEADER), buffer(data))


def has(wanted: int) -> bool:
    """Whether any of these is effective on the host. Those of a user namespace do not count for bpf(2)."""
    if not capabilities()[0] & wanted:
        return False
    try:
        with open("/proc/self/uid_map", "rb", buffering=0) as file:
            return file.read().split() == [b"0", b"0", b"4294967295"]
    except FileNotFoundError:
        return True


def can_load() -> bool:
    return has(BPF | SYS_ADMIN)


def give_up(unwanted: int = -1) -> None:
    effective, permitted, inheritable = (s & ~unwanted for s in capabilities())
    set_capabilities(effective, permitted, inheritable)


def find_user(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(name)) if name.isascii() and name.isdigit() else pwd.getpwnam(name)
    except (KeyError, OverflowError, ValueError):
        raise Error(f"--user {name}: no such user; `getent passwd` lists them") from None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def become(uid: int, gid: int, groups: list[int]) -> None:
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def keep_capabilities_across_become() -> None:
    """They stay permitted, and must be made effective again."""
    syscall("prctl", _SET_KEEPCAPS, 1, 0, 0, 0)


def hide_memory() -> None:
    """Keep other processes of the same user away from this one's memory and descriptors."""
    syscall("prctl", _SET_DUMPABLE, 0, 0, 0, 0)
