"""What the stock filters and Python agree on. A change of any layout needs a new FORMAT."""

from __future__ import annotations

import struct

from ..parsing import values
from ..parsing.prefixes import BITS, Prefix
from . import buckets
from .compiler import FIRST_STEP

FORMAT = 1
PAGE = 65536
FIRST = bytes(4)  # The key of an array's only element.
FOREVER = 2**64 - 1
MAX_LIVE, MAX_NESTING = 65536, 8
KNOCK_TCP, KNOCK_UDP = 1 << 16, 2 << 16

PASSES = ("passed", "unparsed")
DROPS = (
    "interface", "mac", "denied", "unlisted", "rate", "filter", "port", "malformed",
    "knock", "granted", "unknown_key", "forged", "wrong_port", "clock_skew", "before_start", "replayed",
)  # fmt: skip
REASONS = PASSES + DROPS

DEFINES = {
    **{f"ALF_R_{reason.upper()}": number for number, reason in enumerate(REASONS)},
    "ALF_PAGE": PAGE,
    "ALF_SLOTS": buckets.SLOTS,
    "ALF_CROWDED": buckets.CROWDED,
    "ALF_FIRST_STEP": FIRST_STEP,
    "ALF_REASONS": len(REASONS),
    "ALF_EVENTS_PER_SECOND": 1000,
    "ALF_MAX_LIVE": MAX_LIVE,
    "ALF_MAX_NESTING": MAX_NESTING,
    "ALF_MAX_STRAYS": values.MAX_STRAYS,
    "ALF_KNOCK_TCP": KNOCK_TCP,
    "ALF_KNOCK_UDP": KNOCK_UDP,
}

ENTRY = struct.Struct("=QQQ")  # alf_entry
PORT_ENTRY = struct.Struct("=QQ")  # alf_port_entry
GRANT = struct.Struct("=QQ")  # alf_grant
EVENT = struct.Struct("=24sQQqQQ")  # alf_event
WATCH = struct.Struct("=QQQQ")  # alf_watch
CLOCK = struct.Struct("=Qqq")  # alf_clock
SPENT = struct.Struct("=16sQ")  # alf_spent


def prefix_key(prefix: Prefix) -> bytes:
    """struct alf_prefix"""
    return struct.pack("=II16s", 32 + prefix.length, prefix.version, prefix.packed)


def address_of(raw: bytes, version_at: int = 0) -> Prefix:
    """From struct alf_address."""
    version = 4 if raw[version_at] == 4 else 6
    return Prefix(version, int.from_bytes(raw[8 : 8 + BITS[version] // 8], "big"), BITS[version])


def prefix_of(key: bytes) -> Prefix:
    address = address_of(key, 4)
    return address.widened(min(max(key[0] - 32, 0), address.length))
