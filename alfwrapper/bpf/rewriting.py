"""Changes to compiled programs: chaining a user's filter behind the stock one, and replacing the clocks."""

from __future__ import annotations

from ..errors import Error
from ..kernel.bpf import CALL, INSTRUCTION, OWN_FUNCTION

_EXIT, _JUMP, _IF_EQUAL, _IF_NEGATIVE32 = 0x95, 0x05, 0x15, 0xC6
_MOVE, _MOVE32, _SET, _SET32, _ADD, _ADD32, _AND32, _SHIFT_RIGHT32 = 0xBF, 0xBC, 0xB7, 0xB4, 0x07, 0x04, 0x54, 0x74
_LOAD, _STORE, _STORE_VALUE, _LOAD_WIDE, _TO_BIG_ENDIAN, _MAP_VALUE = 0x79, 0x7B, 0x7A, 0x18, 0xDC, 2
_FRAME = 10

# The instructions behind load_byte(), load_half() and load_word(), with their sizes. The offset is a constant, to
# which the indirect ones add a register. The packet is in register 6, and registers 1 to 5 are overwritten.
_ABSOLUTE_LOADS, _INDIRECT_LOADS = {0x30: 1, 0x28: 2, 0x20: 4}, {0x50: 1, 0x48: 2, 0x40: 4}
_STACK_LOADS = {1: 0x71, 2: 0x69, 4: 0x61}
_LOAD_BYTES, _LOAD_BYTES_RELATIVE = 26, 68  # Helpers.
_HEADER_BITS = 20  # ALF_NETWORK is -1 << 20, and ALF_LINK is -2 << 20.

# The user's filter has the 368 bytes of stack above these, and the stock filter's steps need the 128 below.
_SCRATCH_SLOT, _PACKET_SLOT = -376, -384
_RUN_OWN, _SKIP_OWN = 1, 2  # Results of the stock part, in filters/socket.c.
# The helpers that tell the time. The first word of a replay's clocks is the time since boot, the second is TAI.
_CLOCK_OFFSETS = {5: 0, 125: 0, 160: 0, 208: 8}


class _Assembler:
    """Collects instructions. A jump or a call names its target, which may be placed later."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, int, int, int]] = []
        self._labels: dict[object, int] = {}
        self._targets: dict[int, object] = {}

    def label(self, name: object) -> None:
        self._labels[name] = len(self.rows)

    def add(
        self, code: int, to: int = 0, source: int = 0, offset: int = 0, value: int = 0, target: object = None
    ) -> None:
        if target is not None:
            self._targets[len(self.rows)] = target
        self.rows.append((code, source << 4 | to, offset, value))

    def copy(self, row: tuple[int, ...], on_exit: object = None) -> None:
        if row[0] == _EXIT and on_exit is not None:
            self.add(_JUMP, target=on_exit)
        else:
            self.add(row[0], row[1] & 15, row[1] >> 4, row[2], row[3])

    def assembled(self) -> bytes:
        for at, target in self._targets.items():
            code, registers, offset, value = self.rows[at]
            distance = self._labels[target] - at - 1
            if code != CALL and not -32768 <= distance <= 32767:
                raise Error("the filter has over 32,767 instructions; use loops and maps instead of unrolling")
            self.rows[at] = (code, registers, offset, distance) if code == CALL else (code, registers, distance, value)
        return b"".join(INSTRUCTION.pack(*row) for row in self.rows)


def _checked_load(out: _Assembler, row: tuple[int, ...], number: int) -> None:
    """The same load through a helper. Where the instruction would end the whole program, this goes to "refused"."""
    code, registers, _, offset = row
    is_indirect = code in _INDIRECT_LOADS
    size = _INDIRECT_LOADS[code] if is_indirect else _ABSOLUTE_LOADS[code]
    if is_indirect:
        out.add(_MOVE32, 2, registers >> 4)
        if offset:
            out.add(_ADD32, 2, value=offset)
    else:
        out.add(_SET32, 2, value=offset if offset >= 0 else offset % (1 << _HEADER_BITS))
    out.add(_MOVE, 1, 6)
    out.add(_MOVE, 3, _FRAME)
    out.add(_ADD, 3, value=_SCRATCH_SLOT)
    out.add(_SET, 4, value=size)
    # For the relative helper, 0 is the link header and 1 is the network header. It refuses any other number.
    if is_indirect:
        out.add(_IF_NEGATIVE32, 2, offset=2)
        out.add(CALL, value=_LOAD_BYTES)
        out.add(_JUMP, offset=5)
        out.add(_ADD32, 2, value=2 << _HEADER_BITS)
        out.add(_MOVE32, 5, 2)
        out.add(_SHIFT_RIGHT32, 5, value=_HEADER_BITS)
        out.add(_AND32, 2, value=(1 << _HEADER_BITS) - 1)
    elif offset < 0:
        out.add(_SET32, 5, value=2 + (offset >> _HEADER_BITS))
    out.add(CALL, value=_LOAD_BYTES_RELATIVE if is_indirect or offset < 0 else _LOAD_BYTES)
    out.add(_IF_EQUAL, 0, offset=1)  # The verifier follows the failure first, so no branch stays open in a loop.
    out.add(_JUMP, target="refused")
    out.add(_STACK_LOADS[size], 0, _FRAME, _SCRATCH_SLOT)
    if size > 1:
        out.add(_TO_BIG_ENDIAN, 0, value=8 * size)
    out.add(_JUMP, target=("after load", number))


def chain(stock: bytes, own: bytes, accepted: bytes, refused: bytes) -> tuple[bytes, int]:
    """One program that runs `own` if `stock` says so, and then `accepted` or `refused`.

    Also returns where `own` starts. Its instructions keep their distances, so that an error can be traced to its line.
    """
    out, rows = _Assembler(), list(INSTRUCTION.iter_unpack(stock))
    calls = {at: at + 1 + row[3] for at, row in enumerate(rows) if row[:2] == (CALL, OWN_FUNCTION)}
    steps_at = min(calls.values(), default=len(rows))
    out.add(_STORE, _FRAME, 1, _PACKET_SLOT)
    for at, row in enumerate(rows[:steps_at]):
        if at in calls:
            out.add(CALL, source=OWN_FUNCTION >> 4, target=("step", calls[at]))
        else:
            out.copy(row, on_exit="after stock")
    out.label("after stock")
    out.add(_MOVE32, 0, 0)
    out.add(_IF_EQUAL, 0, value=_SKIP_OWN, target="refused")
    out.add(_IF_EQUAL, 0, offset=1, value=_RUN_OWN)
    out.add(_EXIT)

    out.add(_STORE_VALUE, _FRAME, offset=_SCRATCH_SLOT)  # With CAP_BPF alone, a helper's buffer must be written first.
    out.add(_LOAD, 1, _FRAME, _PACKET_SLOT)
    start, loads = len(out.rows), {}
    for at, row in enumerate(INSTRUCTION.iter_unpack(own)):
        if row[0] in _ABSOLUTE_LOADS or row[0] in _INDIRECT_LOADS:
            loads[at] = row
            out.add(_JUMP, target=("load", at))
            out.label(("after load", at))
        else:
            out.copy(row, on_exit="after own")
    for at, row in loads.items():
        out.label(("load", at))
        _checked_load(out, row, at)
    out.label("after own")
    out.add(_MOVE32, 0, 0)
    out.add(_IF_EQUAL, 0, target="refused")

    out.add(_STORE, _FRAME, 0, _SCRATCH_SLOT)
    out.add(_LOAD, 1, _FRAME, _PACKET_SLOT)
    for row in INSTRUCTION.iter_unpack(accepted):
        out.copy(row, on_exit="after accepted")
    out.label("after accepted")
    out.add(_LOAD, 0, _FRAME, _SCRATCH_SLOT)
    out.add(_EXIT)

    out.label("refused")
    out.add(_LOAD, 1, _FRAME, _PACKET_SLOT)
    for row in INSTRUCTION.iter_unpack(refused):
        out.copy(row)
    for at, row in enumerate(rows[steps_at:], steps_at):
        out.label(("step", at))
        out.copy(row)
    return out.assembled(), start


def with_clocks(code: bytes, clocks_fd: int) -> bytes:
    """A program that reads the time from the only element of an array."""
    out, offsets = _Assembler(), set()
    for row in INSTRUCTION.iter_unpack(code):
        if row[:2] == (CALL, 0) and row[3] in _CLOCK_OFFSETS:
            offsets.add(_CLOCK_OFFSETS[row[3]])
            out.add(CALL, source=OWN_FUNCTION >> 4, target=_CLOCK_OFFSETS[row[3]])
        else:
            out.copy(row)
    for offset in offsets:
        out.label(offset)
        out.add(_LOAD_WIDE, 0, _MAP_VALUE, value=clocks_fd)
        out.add(0, value=offset)
        out.add(_LOAD, 0, 0)
        out.add(_EXIT)
    return out.assembled()
