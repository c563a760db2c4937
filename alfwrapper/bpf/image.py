"""A policy as the block of memory that filters/stock/table.h reads."""

from __future__ import annotations

import json
import mmap
import struct
from hashlib import blake2b
from typing import Any

from ..kernel.bpf import Map
from ..parsing import values
from ..parsing.prefixes import BITS, Prefix
from ..rules.model import Policy
from ..rules.ranges import Ranges, flatten
from . import buckets, layouts

_START = struct.Struct("=II???xI")
_SEQUENCE = struct.Struct("=QII64I")
_HEADER_SIZE = 712
_MAX_NOTES = 16 << 20


def interface_hash(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest(), "big") >> 1


def sequence_id(policy: Policy, kind: str) -> int:
    """Above every key's id. A changed sequence is another one, so its grants and half-finished knocks are void."""
    return 1 << 56 | int.from_bytes(
        blake2b(ascii((kind, getattr(policy, kind))).encode(), digest_size=7).digest(), "big"
    )


def _sequence(policy: Policy, kind: str) -> bytes:
    knocks: list[values.Knock] = getattr(policy, kind)
    ports = [(layouts.KNOCK_TCP if knock.tcp else layouts.KNOCK_UDP) | knock.port for knock in knocks]
    multiplier = 1
    while len(slots := {port * multiplier >> 26 & 63: port for port in ports}) < len(ports):
        multiplier = (multiplier + 0x9E3779B9) & 0xFFFFFFFF  # About one in eight fits the longest sequence.
    entries = [slots[slot] << 8 | ports.index(slots[slot]) + 1 if slot in slots else 0 for slot in range(64)]
    return _SEQUENCE.pack(sequence_id(policy, kind), len(ports), multiplier, *entries)


class TableImage:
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
        at = (self._size + 127) & ~127  # So that no bucket lies across two pages.
        self._parts.append((at, part))
        self._size = at + len(part)
        return at

    def _ranges(self, ranges: Ranges) -> bytes:
        base, shift, inner, slots, spills = buckets.build(ranges)
        return buckets.FIELDS.pack(base, shift, inner, self._add(slots), self._add(spills))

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
        return self._size // layouts.PAGE + 1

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


class Reader:
    """Looks addresses up in a table, in place."""

    def __init__(self, table: Map) -> None:
        self._memory = table.memory(mmap.ACCESS_READ)

    def tag(self, address: Prefix) -> int:
        fields_at = _START.size + buckets.FIELDS.size * (address.version == 6)
        return buckets.find(self._memory, fields_at, address.version, address.network)
