"""Joins separately compiled filters into one program, so that a user's C never meets ours."""

from __future__ import annotations

from ..errors import Error
from ..kernel.bpf import INSTRUCTION

_EXIT, _JUMP, _JUMP_IF_EQUAL, _JUMP_IF_UNEQUAL, _LOAD, _STORE = 0x95, 0x05, 0x15, 0x55, 0x79, 0x7B
_PACKET_SLOT = -512  # The far end of the stack keeps the filters' argument.

_SAVE = INSTRUCTION.pack(_STORE, 1 << 4 | 10, _PACKET_SLOT, 0)
_RESTORE = INSTRUCTION.pack(_LOAD, 10 << 4 | 1, _PACKET_SLOT, 0)
_CUT_TO_INT = INSTRUCTION.pack(0xBC, 0, 0, 0)  # w0 = w0


def _then(code: bytes, goes_on: int) -> bytes:
    """Turn each exit into a jump to the end, where a test of the result against 0 may go on."""
    linked = bytearray(code)
    for at in range(0, len(code), 8):
        if code[at] == _EXIT:
            distance = (len(code) - at) // 8 - 1
            if distance > 32767:
                raise Error("the filter has over 32,767 instructions; use loops and maps instead of unrolling")
            linked[at : at + 8] = INSTRUCTION.pack(_JUMP, 0, distance, 0)
    leave = INSTRUCTION.pack(goes_on, 0, 1, 0) + INSTRUCTION.pack(_EXIT, 0, 0, 0)
    return bytes(linked) + _CUT_TO_INT + leave + _RESTORE


def chain(stock: bytes, own: bytes, refused: bytes) -> tuple[bytes, int]:
    """`own` runs when `stock` passes, and `refused` when `own` drops. Also gives the first instruction of `own`."""
    head = _SAVE + _then(stock, _JUMP_IF_UNEQUAL)
    return head + _then(own, _JUMP_IF_EQUAL) + refused, len(head) // 8
