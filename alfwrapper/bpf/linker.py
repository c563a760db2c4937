"""The linker. It links a filter to the steps that it calls, and chains a user's filter behind the stock one."""

from __future__ import annotations

import re

from ..errors import Error
from ..kernel.bpf import CALL, INSTRUCTION, OWN_FUNCTION

_EXIT, _JUMP, _JUMP_IF_EQUAL, _JUMP_IF_UNEQUAL, _LOAD, _STORE = 0x95, 0x05, 0x15, 0x55, 0x79, 0x7B
_PACKET_SLOT = -384  # Keeps the filters' argument. The stock filter's steps need the rest of the 512 bytes.

_SAVE = INSTRUCTION.pack(_STORE, 1 << 4 | 10, _PACKET_SLOT, 0)
_RESTORE = INSTRUCTION.pack(_LOAD, 10 << 4 | 1, _PACKET_SLOT, 0)
_CUT_TO_INT = INSTRUCTION.pack(0xBC, 0, 0, 0)  # w0 = w0

_FIRST_STEP = 0x7000  # No real helper has a number this high.


def step_numbers(source: str) -> dict[str, int]:
    """The made-up helper that stands for each function alf_step_NAME. filters/stock/steps.h says why."""
    names = sorted(set(re.findall(r"\balf_step_(\w+)\(", source)))
    return {name: number for number, name in enumerate(names, _FIRST_STEP)}


def link(functions: dict[str, bytes], entry: str, steps: dict[str, int]) -> bytearray:
    """The entry function, followed by the steps that it calls."""
    names = {number: f"alf_step_{name}" for name, number in steps.items()}
    code, places = bytearray(functions[entry]), {}
    at = -8
    while (at := at + 8) < len(code):  # It grows, and a step may call another.
        operation, registers, _, helper = INSTRUCTION.unpack_from(code, at)
        if (operation, registers) == (CALL, 0) and helper in names:
            if helper not in places:
                places[helper] = len(code)
                code += functions[names[helper]]
            INSTRUCTION.pack_into(code, at, CALL, OWN_FUNCTION, 0, (places[helper] - at) // 8 - 1)
    return code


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
    instructions = enumerate(INSTRUCTION.iter_unpack(stock))
    calls = {at: at + 1 + each[3] for at, each in instructions if each[:2] == (CALL, OWN_FUNCTION)}
    steps_at = min(calls.values())
    head = _SAVE + _then(stock[: steps_at * 8], _JUMP_IF_UNEQUAL)
    code = bytearray(head + _then(own, _JUMP_IF_EQUAL) + refused)
    for at, target in calls.items():  # The steps move to the end, and each call one place on, past _SAVE.
        if at < steps_at:
            distance = len(code) // 8 + target - steps_at - at - 2
            INSTRUCTION.pack_into(code, (at + 1) * 8, CALL, OWN_FUNCTION, 0, distance)
    return bytes(code) + stock[steps_at * 8 :], len(head) // 8
