"""The calls that Python's os module lacks."""

from __future__ import annotations

import ctypes
import os

from ..errors import Error

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

# The C library has no function for these, or not in every version. It has one for each of the others.
_EVERYWHERE = {"close_range": 436, "pidfd_getfd": 438}
_GENERIC = {"bpf": 280, "membarrier": 283, **_EVERYWHERE}
_X86_64 = {"bpf": 321, "membarrier": 324, **_EVERYWHERE}
_NUMBERS = {"x86_64": _X86_64, "aarch64": _GENERIC, "riscv64": _GENERIC}.get(os.uname().machine)


def syscall(name: str, *arguments: int | ctypes.Array[ctypes.c_char]) -> int:
    if _NUMBERS is None or ctypes.sizeof(ctypes.c_long) != 8:
        raise Error(f"{os.uname().machine} is not supported; use a 64-bit Python on x86-64, arm64 or riscv64")
    wide = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = _libc.syscall(ctypes.c_long(_NUMBERS[name]), *wide) if name in _NUMBERS else _libc[name](*wide)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def buffer(content: bytes | int) -> ctypes.Array[ctypes.c_char]:
    """Memory that the kernel may read or write: a copy of some bytes, or so many zeros."""
    if isinstance(content, int):
        return ctypes.create_string_buffer(content)
    return ctypes.create_string_buffer(content, len(content))


address = ctypes.addressof
