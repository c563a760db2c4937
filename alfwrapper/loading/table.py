"""A policy as the block of memory that filters/stock/table.h reads."""

from __future__ import annotations

import json
import mmap
import struct
from bisect import bisect_left
from hashlib import blake2b
from itertools import repeat
from typing import Any

from ..kernel.bpf import Map
from ..policy import values
from ..policy.model import Policy
from ..policy.prefixes import BITS
from ..policy.ranges import Ranges, flatten
from . import layout

_START = struct.Struct("=II???xI")
_RANGES = struct.Struct("=Q5I4x")
_SEQUENCE = struct.Struct("=QII64I")
_HEADER_SIZE = 728
_BUCKET = struct.Struct("=II8s")
_MAX_NOTES = 16 << 20


def interface_hash(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest(), "big") >> 1


def _buckets(ranges: Ranges) -> tuple[int, int, bytes]:
    """Base, shift and the buckets, over an address's top 64 bits at most."""
    tops = memoryview(ranges.starts).cast("I") if ranges.version == 4 else memoryview(ranges.starts).cast("Q")[1::2]
    count = len(tops)
    # A few far-off prefixes, such as ::1, share the outer buckets rather than stretch them all.
    base, top = tops[min(1 + count // 64, count - 1)], tops[count - 1 - count // 64]
    bits = count.bit_length()
    shift = max((top - base).bit_length() - max(min(bits, 16), min(bits - 2, 20)), 0)
    edges = range(base + (1 << shift), top + 1, 1 << shift)
    firsts = [0, *(at - 1 for at in map(bisect_left, repeat(tops), edges)), count - 1]
    tags, pack = bytes(ranges.tags + ranges.tags[-1:] * 7), _BUCKET.pack
    buckets = [pack(first, last - first + 1, tags[first : first + 8]) for first, last in zip(firsts, firsts[1:])]
    return base, shift, b"".join(buckets)


def sequence_id(policy: Policy, kind: str) -> int:
    """Above every key's id. A changed sequence is another one, so its grants and half-finished knocks are void."""
    return 1 << 56 | int.from_bytes(
        blake2b(ascii((kind, getattr(policy, kind))).encode(), digest_size=7).digest(), "big"
    )


def _sequence(policy: Policy, kind: str) -> bytes:
    knocks: list[values.Knock] = getattr(policy, kind)
    ports = [(layout.KNOCK_TCP if knock.tcp else layout.KNOCK_UDP) | knock.port for knock in knocks]
    multiplier = 1
    while len(slots := {port * multiplier >> 26 & 63: port for port in ports}) < len(ports):
        multiplier = (multiplier + 0x9E3779B9) & 0xFFFFFFFF  # About one in eight fits the longest sequence.
    entries = [slots[slot] << 8 | ports.index(slots[slot]) + 1 if slot in slots else 0 for slot in range(64)]
    return _SEQUENCE.pack(sequence_id(policy, kind), len(ports), multiplier, *entries)


class Image:
    """`notes` is what people and `reload` need to know. It is swapped with the rules it describes."""

    def __init__(self, policy: Policy, notes: dict[str, Any]) -> None:
        self._parts: list[tuple[int, bytes | bytearray]] = []
        self._size = _HEADER_SIZE
        self.ranges = {version: flatten(policy.addresses, version) for version in BITS}

        grantors = [(key.id, key.secret) for key in policy.keys]
        grantors += [(sequence_id(policy, kind), b"") for kind in ("sequence", "source_ports") if getattr(policy, kind)]
        interval = policy.rate.period // policy.rate.burst if policy.rate else 0
        fields = [
            *map(self._ranges, self.ranges.values()),
            self._set({interface_hash(name) for name in policy.interfaces}),
            self._set({int.from_bytes(mac, "little") for mac in policy.macs}),
            self._set({number for number, _ in grantors}),
            struct.pack("=Q", self._keys([secret for _, secret in sorted(grantors) if secret])),
            struct.pack("=3Q", policy.knock_open, policy.knock_timeout, policy.knock_skew // 10**6),
            struct.pack("=2Q", interval, interval * policy.rate.burst if policy.rate else 0),
            _sequence(policy, "source_ports"),
            _sequence(policy, "sequence"),
            bytes(8),
        ]
        ports_at = self._ports(policy)
        text = json.dumps(notes).encode()
        start = _START.pack(self._add(text), len(text), policy.dry_run, policy.closed, policy.knock_wide, ports_at)
        self._parts.append((0, start + b"".join(fields)))
        assert len(self._parts[-1][1]) == _HEADER_SIZE

    def _add(self, part: bytes | bytearray) -> int:
        at = (self._size + 63) & ~63
        self._parts.append((at, part))
        self._size = at + len(part)
        return at

    def _ranges(self, ranges: Ranges) -> bytes:
        base, shift, buckets = _buckets(ranges)
        buckets_at, starts_at = self._add(buckets), self._add(ranges.starts)
        # A search may look at seven ranges past the last. They start at the highest address, and have the last tag.
        self._parts.append((self._size, b"\xff" * 7 * 16))
        self._size += 7 * 16
        return _RANGES.pack(
            base, shift, len(buckets) // _BUCKET.size - 1, buckets_at, starts_at, self._add(ranges.tags)
        )

    def _set(self, members: set[int]) -> bytes:
        items = b"".join(member.to_bytes(16, "little") for member in sorted(members))
        return struct.pack("=IIQ", self._add(items), len(members), min(members, default=2**64 - 1))

    def _keys(self, secrets: list[bytes]) -> int:
        if not secrets:
            return 0
        from .blake2s import keyed_state

        return self._add(b"".join(map(keyed_state, secrets)))

    def _ports(self, policy: Policy) -> int:
        if not policy.ports:
            return 0
        denied = bytearray(2 * 65536)
        for slots, _ in policy.ports:
            denied[slots.start : slots.stop] = b"\1" * len(slots)
        return self._add(denied)

    @property
    def pages(self) -> int:
        return self._size // layout.PAGE + 1

    def digest(self) -> bytes:
        digest = blake2b()
        for _, part in self._parts:
            digest.update(part)
        return digest.digest()

    def write(self, table: Map) -> None:
        with table.memory() as memory:
            for at, part in self._parts:
                memory[at : at + len(part)] = part


def read_notes(table: Map) -> Any:
    with table.memory(mmap.ACCESS_READ) as memory:
        at, size = _START.unpack_from(memory)[:2]
        return json.loads(memory[at : at + min(size, _MAX_NOTES)])


def read_ranges(table: Map, version: int) -> Ranges:
    with table.memory(mmap.ACCESS_READ) as memory:
        _, _, last, buckets_at, starts_at, tags_at = _RANGES.unpack_from(
            memory, _START.size + _RANGES.size * (version == 6)
        )
        count = sum(struct.unpack_from("=II", memory, buckets_at + _BUCKET.size * last))
        starts = memory[starts_at : starts_at + count * BITS[version] // 8]
        return Ranges(version, starts, memory[tags_at : tags_at + count])
