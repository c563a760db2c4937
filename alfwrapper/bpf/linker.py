"""Links a program to the steps that it calls."""

from __future__ import annotations

import re

from ..kernel.bpf import CALL, INSTRUCTION, OWN_FUNCTION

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
