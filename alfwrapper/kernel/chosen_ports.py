"""Whether a UDP socket's port was chosen by its program, as a server's is, or picked by the kernel.

The kernel notes that in the socket, and shows it only to a BPF iterator. libbpf, which comes with BCC, says where.
"""

from __future__ import annotations

import ctypes
import errno
import struct

from .bpf import CALL, INSTRUCTION, iterate

_STRUCT, _FUNCTION = 4, 12
_PORT_LOCK = 8  # SOCK_BINDPORT_LOCK
_GET_COOKIE, _WRITE = 46, 127


def _look_up() -> tuple[int, int]:
    """The id of the iterator over UDP sockets, and the bit of struct sock at which sk_userlocks starts."""
    library = ctypes.CDLL("libbpf.so.1")
    library.libbpf_set_print(None)
    library.btf__load_vmlinux_btf.restype = ctypes.c_void_p
    library.btf__type_by_id.restype = ctypes.POINTER(ctypes.c_uint32)
    library.btf__name_by_offset.restype = ctypes.c_char_p
    if not (types := ctypes.c_void_p(library.btf__load_vmlinux_btf())):
        raise OSError(errno.ENOENT, "the kernel does not describe its types")
    try:
        words = library.btf__type_by_id(types, library.btf__find_by_name_kind(types, b"sock", _STRUCT))
        for at in range(3, 3 + 3 * (words[1] & 0xFFFF), 3):  # Each member is a name, a type and an offset.
            if library.btf__name_by_offset(types, words[at]) == b"sk_userlocks":
                return library.btf__find_by_name_kind(types, b"bpf_iter_udp", _FUNCTION), words[at + 2] & 0xFFFFFF
        raise OSError(errno.ENOENT, "this kernel's sockets have no sk_userlocks")
    finally:
        library.btf__free(types)


def _program(offset: int) -> bytes:
    """For each socket, it writes the cookie and the byte at this offset, as two 64-bit numbers."""
    rows = [
        (0x79, 6, 1, 0, 0),  # r6 = context->meta
        (0x79, 1, 1, 8, 0),  # r1 = context->udp_sk
        (0x15, 1, 0, 9, 0),  # There is none after the last.
        (0x71, 2, 1, offset, 0),
        (0x7B, 10, 2, -8, 0),
        (CALL, 0, 0, 0, _GET_COOKIE),
        (0x7B, 10, 0, -16, 0),
        (0x79, 1, 6, 0, 0),  # r1 = meta->seq
        (0xBF, 2, 10, 0, 0),  # r2 and r3 = the 16 bytes at the top of the stack
        (0x07, 2, 0, 0, -16),
        (0xB7, 3, 0, 0, 16),
        (CALL, 0, 0, 0, _WRITE),
        (0xB7, 0, 0, 0, 0),  # return 0
        (0x95, 0, 0, 0, 0),
    ]
    return b"".join(INSTRUCTION.pack(code, source << 4 | target, *rest) for code, target, source, *rest in rows)


def cookies() -> set[int]:
    """Of the UDP sockets in this network namespace whose program named the port. It needs root. Raises OSError."""
    function, bit = _look_up()
    data = iterate(function, _program(bit // 8))
    return {cookie for cookie, locks in struct.iter_unpack("=2Q", data) if locks >> bit % 8 & _PORT_LOCK}
