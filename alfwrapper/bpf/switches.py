"""Sets the switches of a stock program, and removes the code that they cut off. See filters/stock/switches.h."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection

from ..kernel.bpf import CALL, INSTRUCTION, OWN_FUNCTION
from ..rules.table import BUILT_IN_KINDS, KINDS

# The last two are for the UDP socket that hears tokens for a TCP service, and for a guard that remembers nothing.
NAMES = (*(kind for kind in KINDS if kind not in BUILT_IN_KINDS), "tokens_only", "guard")
DEFINES = "".join(f"\n#define ALF_{name.upper()} ALF_SWITCH({number})" for number, name in enumerate(NAMES))

_JUMP, _IF_EQUAL, _EXIT, _FRAME = 0x05, 0x15, 0x95, 10
_JUMP_CLASSES = (5, 6)

Row = tuple[int, ...]  # Operation, registers, offset, immediate.


def _reachable(rows: list[Row], on: Collection[str]) -> tuple[list[int], dict[int, int]]:
    """The places of the instructions that can run, and where each jump or call among them leads.

    A switch that is on becomes a plain jump in `rows`, and one that is off is left out.
    """
    seen, kept, targets, starts = set(), [], {}, [0]
    while starts:
        at = starts.pop()
        while at not in seen:
            seen.add(at)
            operation, registers, offset, value = rows[at]
            if operation == _IF_EQUAL and registers == _FRAME:
                if NAMES[value] not in on:
                    at += 1
                    continue
                operation = _JUMP
                rows[at] = (_JUMP, 0, offset, 0)
            kept.append(at)
            if operation == _EXIT:
                break
            if operation & 7 in _JUMP_CLASSES and (operation != CALL or registers == OWN_FUNCTION):
                targets[at] = at + 1 + (value if operation == CALL else offset)
                starts.append(targets[at])
                if operation == _JUMP:
                    break
            at += 1
    return sorted(kept), targets


def set_to(code: bytes, on: Collection[str]) -> tuple[bytes, dict[int, int]]:
    """The program with these switches on and the others off, and the new place of each instruction that stays."""
    rows: list[Row] = list(INSTRUCTION.iter_unpack(code))
    kept, targets = _reachable(rows, on)
    # A jump over nothing but removed code goes too. A jump to a removed instruction lands on the next one that stays.
    following = [*kept[1:], len(rows)]
    kept = [at for at, after in zip(kept, following) if rows[at][0] != _JUMP or not at < targets[at] <= after]
    places = {at: place for place, at in enumerate(kept)}
    result = bytearray(b"".join([code[8 * at : 8 * at + 8] for at in kept]))
    for at in targets.keys() & places.keys():
        operation, registers, offset, value = rows[at]
        distance = bisect_left(kept, targets[at]) - places[at] - 1
        fields = (offset, distance) if operation == CALL else (distance, value)
        INSTRUCTION.pack_into(result, 8 * places[at], operation, registers, *fields)
    return bytes(result), places
