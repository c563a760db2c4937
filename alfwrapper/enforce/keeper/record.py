"""Which process is a filter's keeper, and what trouble it has."""

from __future__ import annotations

import os
import select
import struct
from typing import NamedTuple

from ...bpf import layouts
from ...bpf.kernel_filter import KernelFilter, now
from ...kernel import processes
from ...kernel.bpf import Descriptor, Map
from ...rules.table import KEEPER_KINDS
from ..events import watch_state
from ..metadata import Metadata

_LAYOUT = struct.Struct("=IIQ")
UNWRITTEN, DAMAGED, LATER = 1, 2, 4
_TROUBLES = {
    UNWRITTEN: "the spent-tokens file cannot be written, so a recent knock could be replayed after a restart; "
    "make room in the state folder, and check that it is writable",
    DAMAGED: "the spent-tokens file was damaged when this filter started; what could be read was kept, but a knock "
    "from just before the start may have been replayable; check the disk",
    LATER: "a later alfwrapper wrote the spent-tokens file, so this one leaves it alone, and a recent knock could be "
    "replayed after a restart; upgrade, or move the file away",
}
GONE = (
    "its keeper is gone, so new interfaces and some knocks go unheard, and Reject= is silent; `reload` starts another"
)
_NO_LOGGER = "its logger is gone, so drops do not reach the journal; `reload` starts another"


class Record(NamedTuple):
    pid: int = 0
    trouble: int = 0  # As bits.
    birth: int = 0  # The process's start time, which tells it from a later one with its number. 0 if unknown.

    @classmethod
    def read(cls, keeper: Map) -> Record:
        return cls(*_LAYOUT.unpack(keeper.get(layouts.FIRST) or b""))

    def write(self, keeper: Map) -> None:
        keeper.put(layouts.FIRST, _LAYOUT.pack(*self))


def _is_running(number: int) -> bool:
    """This does not use /proc, where hidepid= hides a keeper even from its own user."""
    try:
        process = Descriptor(os.pidfd_open(number))
        if os.geteuid() != 0:
            os.kill(number, 0)  # It fails if another user's process has the number now.
    except (OSError, OverflowError):
        return False
    ended = select.poll()
    ended.register(process.fd, select.POLLIN)
    return not ended.poll(0)


def pid(loaded: KernelFilter) -> int | None:
    """None when the keeper is dead, or none is needed."""
    return _living(Record.read(loaded["keeper"]) if "keeper" in loaded else Record())


def logger_pid(loaded: KernelFilter) -> int | None:
    """None unless a logger is at work that knows the rules in force."""
    state = watch_state(loaded)
    is_current = state.logger_table == loaded["table"].id
    return _living(Record(state.logger_pid, 0, state.logger_birth)) if is_current else None


def _living(known: Record) -> int | None:
    if not known.pid or not _is_running(known.pid):
        return None
    seen = processes.birth(known.pid)
    # A time namespace's offset may be rounded either way.
    return None if seen and known.birth and abs(seen - known.birth) > 1 else known.pid


def describe(trouble: int) -> list[str]:
    return [text for bit, text in _TROUBLES.items() if trouble & bit]


def problems(loaded: KernelFilter, known: Metadata) -> list[str]:
    """For `status`."""
    found = [_NO_LOGGER] if "Log" in known.rule_keys and not logger_pid(loaded) else []
    if KEEPER_KINDS.isdisjoint(loaded.label.kinds):
        return found
    found += describe(Record.read(loaded["keeper"]).trouble)
    return found if pid(loaded) else [GONE, *found]


def retire_logger(loaded: KernelFilter) -> None:
    state = watch_state(loaded)
    state.logger_since, state.logger_pid = now(), 0


def retire(loaded: KernelFilter) -> None:
    """Tell the keeper and the logger to end, since their filter is off."""
    retire_logger(loaded)
    if "keeper" in loaded:
        Record(birth=1).write(loaded["keeper"])
