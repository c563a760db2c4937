"""How this process's clocks differ from those that a filter reads."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import cache


@cache
def boot_offset() -> int:
    """Nanoseconds by which a time namespace shifts CLOCK_BOOTTIME. Filters read the host's clock."""
    with suppress(OSError), open("/proc/self/timens_offsets") as file:
        for name, seconds, nanoseconds in map(str.split, file):
            if name == "boottime":
                return int(seconds) * 10**9 + int(nanoseconds)
    return 0


def tai_ahead_ms() -> int:
    """A filter's only wall clock is TAI, and an NTP daemon may set its offset at any time."""
    return round(time.clock_gettime(time.CLOCK_TAI) - time.time()) * 1000
