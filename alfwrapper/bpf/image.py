"""A policy as the block of memory that filters/stock/table.h reads."""

from __future__ import annotations

import ctypes
import json
import mmap
from hashlib import blake2b
from typing import Any

from ..kernel.bpf import Map
from ..parsing import values
from ..parsing.prefixes import BITS, Prefix
from ..rules.model import Policy
from ..rules.ranges import Ranges, flatten
from . import buckets, layouts

_MAX_METADATA = 16 << 20


def interface_hash(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest(), "big") >> 1


def sequence_id(policy: Policy, kind: str) -> int:
    """Above every key's id. A changed sequence is another one, so its grants and half-finished knocks are void."""
    return 1 << 56 | int.from_bytes(
        blake2b(ascii((kind, getattr(policy, kind))).encode(), digest_size=7).digest(), "big"
    )


def _sequence(policy: Policy, kind: str) -> Any:
    knocks: list[values.Knock] = getattr(policy, kind)
    ports = [(layouts.KNOCK_TCP if knock.tcp else layouts.KNOCK_UDP) | knock.port for knock in knocks]
    multiplier = 1
    while len(slots := {port * multiplier >> 26 & 63: port for port in ports}) < len(ports):
        multiplier = (multiplier + 0x9E3779B9) & 0xFFFFFFFF  # About one in eight fits the longest sequence.
    entries = [slots[slot] << 8 | ports.index(slots[slot]) + 1 if slot in slots else 0 for slot in range(64)]
    return layouts.Sequence(id=sequence_id(policy, kind), count=len(ports), multiplier=multiplier, slot=tuple(entries))


class TableImage:
    """`metadata` is what people and `reload` need to know. It is swapped with the rules that it describes."""

    def __init__(self, policy: Policy, metadata: dict[str, Any]) -> None:
        self._parts: list[tuple[int, bytes | bytearray]] = []
        self._size = ctypes.sizeof(layouts.Rules)
        self.ranges = {version: flatten(policy.addresses, version) for version in BITS}

        grantors = [(key.id, key.secret) for key in policy.keys]
        grantors += [(sequence_id(policy, kind), b"") for kind in ("sequence", "source_ports") if getattr(policy, kind)]
        interval = policy.rate.period // policy.rate.burst if policy.rate else 0
        text = json.dumps(metadata).encode()
        header = layouts.Rules(
            v4=self._ranges(self.ranges[4]),
            v6=self._ranges(self.ranges[6]),
            interfaces=self._set({interface_hash(name) for name in policy.interfaces}),
            macs=self._set({int.from_bytes(mac, "little") for mac in policy.macs}),
            grantors=self._set({number for number, _ in grantors}),
            keys_at=self._keys([secret for _, secret in sorted(grantors) if secret]),
            ports_at=self._ports(policy),
            metadata_at=self._add(text),
            metadata_size=len(text),
            dry_run=policy.dry_run,
            closed=policy.closed,
            wide=policy.knock_wide,
            open_ns=policy.knock_open,
            timeout_ns=policy.knock_timeout,
            skew_ms=policy.knock_skew // 10**6,
            rate_interval_ns=interval,
            rate_period_ns=interval * policy.rate.burst if policy.rate else 0,
            source_ports=_sequence(policy, "source_ports"),
            sequence=_sequence(policy, "sequence"),
        )
        self._parts.append((0, bytes(header)))

    def _add(self, part: bytes | bytearray) -> int:
        at = (self._size + 127) & ~127  # So that no bucket lies across two pages.
        self._parts.append((at, part))
        self._size = at + len(part)
        return at

    def _ranges(self, ranges: Ranges) -> Any:
        base, shift, inner, slots, spills = buckets.build(ranges)
        return layouts.Ranges(
            base=base, shift=shift, inner=inner, buckets_at=self._add(slots), spills_at=self._add(spills)
        )

    def _set(self, members: set[int]) -> Any:
        items = b"".join(member.to_bytes(16, "little") for member in sorted(members))
        return layouts.Set(values_at=self._add(items), count=len(members), first=min(members, default=2**64 - 1))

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


class TableReader:
    """Reads a table in place."""

    def __init__(self, table: Map) -> None:
        self._memory = table.memory(mmap.ACCESS_READ)
        self._header = layouts.Rules.from_buffer_copy(self._memory)

    def metadata(self) -> Any:
        at = self._header.metadata_at
        return json.loads(self._memory[at : at + min(self._header.metadata_size, _MAX_METADATA)])

    def tag(self, address: Prefix) -> int:
        fields = self._header.v4 if address.version == 4 else self._header.v6
        return buckets.find(self._memory, fields, address.version, address.network)
