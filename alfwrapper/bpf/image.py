"""A policy as the block of memory that filters/stock/table.h reads."""

from __future__ import annotations

import ctypes
import json
import mmap
from _blake2 import blake2b  # The same as hashlib's, which would load OpenSSL at every start.
from collections import Counter
from typing import Any

from ..addresses import ports, values
from ..addresses.prefixes import Prefix
from ..errors import Error
from ..kernel.bpf import Map
from ..rules import ranges
from ..rules.model import Policy
from ..rules.ranges import Ranges, flatten
from . import buckets, layouts

_MAX_METADATA = 32 << 20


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


def _pace(rate: values.Rate) -> Any:
    interval = rate.period // rate.burst
    return layouts.Pace(interval, interval * rate.burst)


class TableImage:
    """`metadata` and `details` are for people and for `reload`. They are swapped with the rules they describe."""

    def __init__(self, policy: Policy, metadata: dict[str, Any], details: dict[str, Any]) -> None:
        self._policy = policy
        self._parts: list[tuple[int, bytes | bytearray]] = []
        self._names: set[int] = set()
        self._size = len(policy.sections) * layouts.SECTION_SIZE + ctypes.sizeof(layouts.Rules)

        # These come first, since they must lie in the first page.
        self._paces = [self._add(bytes(_pace(part.flow_rate))) if part.flow_rate else 0 for part in policy.parts]
        self._header, *sections = (self._section(number, part) for number, part in enumerate(policy.parts))
        self._parts += [(each.section * layouts.SECTION_SIZE, bytes(each)) for each in sections]
        if policy.sections:
            self._add_port_table()
        if policy.outgoing:
            self._add_destinations()
        text = json.dumps(metadata).encode()
        self._header.metadata_at, self._header.metadata_size = self._add(text), len(text)
        self._digested = len(self._parts)
        self.details = details  # They come last, so they may still change.
        if max(len(text), len(json.dumps(details))) > _MAX_METADATA // 2:
            raise Error(f"the text of these rules is over {_MAX_METADATA >> 21} MiB; put the addresses in a list file")
        if self._names:
            self._add_names()

    def _section(self, number: int, policy: Policy) -> Any:
        grantors = [(key.id, key.secret) for key in policy.keys]
        grantors += [(sequence_id(policy, kind), b"") for kind in ("sequence", "source_ports") if getattr(policy, kind)]
        pace = _pace(policy.rate) if policy.rate else layouts.Pace()
        header = layouts.Rules(
            section=number,
            v4=self._ranges(ranges.of(policy)[4]),
            v6=self._ranges(ranges.of(policy)[6]),
            interfaces=self._interfaces(policy.interfaces),
            macs=self._set({int.from_bytes(mac, "little") for mac in policy.macs}),
            grantors=self._set({number for number, _ in grantors}),
            keys_at=self._keys([secret for _, secret in sorted(grantors) if secret]),
            ports_at=self._ports(policy),
            dry_run=policy.dry_run,
            closed=policy.closed,
            rejects=self._policy.rejects(policy) and not policy.dry_run,
            wide=policy.knock_wide,
            discovery=policy.discovery,
            open_ns=policy.knock_open,
            timeout_ns=policy.knock_timeout,
            skew_ms=policy.knock_skew // 10**6,
            rate_interval_ns=pace.interval_ns,
            rate_period_ns=pace.period_ns,
            flow_rate_at=self._paces[number],
            source_ports=_sequence(policy, "source_ports"),
            sequence=_sequence(policy, "sequence"),
        )
        if policy.trusted_interfaces:
            header.trusted_interfaces = self._interfaces(policy.trusted_interfaces)
        return header

    def _add_port_table(self) -> None:
        numbers = bytearray(ports.SLOTS)
        for number, part in enumerate(self._policy.parts):
            if part.ports:
                part.ports.mark(numbers, number)
            if part.sequence:
                self._header.sequence_section = number
        self._header.sections_at = self._add(numbers)

    def _add_destinations(self) -> None:
        """Ports for which the same rules hold share one list of ranges."""
        entries, numbers, lists = self._policy.outgoing, bytearray(ports.SLOTS), []
        for number, (holds, spans) in enumerate(ranges.port_groups(entries).items()):
            ports.Ports.of(spans).mark(numbers, number)
            # A rule for other ports stays in its place, emptied, so that the rules keep their numbers.
            chosen = [each if kept else each._replace(codes={4: [], 6: []}) for each, kept in zip(entries, holds)]
            lists.append(layouts.Destinations(v4=self._ranges(flatten(chosen, 4)), v6=self._ranges(flatten(chosen, 6))))
        self._header.destination_ports_at = self._add(numbers)
        self._header.destinations_at = self._add(b"".join(map(bytes, lists)))
        self._header.outgoing_closed = self._policy.outgoing_closed
        self._header.outgoing_differs = self._policy.outgoing_dry_run != self._policy.dry_run

    def _add(self, part: bytes | bytearray) -> int:
        at = (self._size + 127) & ~127  # So that no bucket lies across two pages.
        self._parts.append((at, part))
        self._size = at + len(part)
        if self._size >> 32:
            raise Error("these rules need a table of over 4 GiB; use shorter lists, or fewer groups of ports")
        return at

    def _ranges(self, flat: Ranges) -> Any:
        base, shift, inner, slots, spills = buckets.build(flat)
        return layouts.Ranges(
            base=base, shift=shift, inner=inner, buckets_at=self._add(slots), spills_at=self._add(spills)
        )

    def _set(self, members: set[int]) -> Any:
        items = b"".join(member.to_bytes(16, "little") for member in sorted(members))
        return layouts.Set(values_at=self._add(items), count=len(members), first=min(members, default=2**64 - 1))

    def _interfaces(self, names: list[str]) -> Any:
        hashes = set(map(interface_hash, names))
        made = self._set(hashes)
        self._names.update(each ^ made.values_at for each in hashes)
        return made

    def _add_names(self) -> None:
        count, room = 1, len(layouts.Names().name)
        while max(Counter(name % count for name in self._names).values()) > room:
            count *= 2
        table, used = (layouts.Names * count)(), Counter[int]()
        for name in self._names:
            table[name % count].name[used[name % count]] = name
            used[name % count] += 1
        self._header.names_at, self._header.names_mask = self._add(bytes(table)), count - 1

    def _keys(self, secrets: list[bytes]) -> int:
        if not secrets:
            return 0
        from .blake2s import keyed_state

        return self._add(b"".join(map(keyed_state, secrets)))

    def _ports(self, policy: Policy) -> int:
        if not policy.denied_ports:
            return 0
        denied = bytearray(ports.SLOTS)
        for slots, _ in policy.denied_ports:
            denied[slots.start : slots.stop] = b"\1" * len(slots)
        return self._add(denied)

    @property
    def pages(self) -> int:
        return (self._size + len(json.dumps(self.details))) // layouts.PAGE + 1

    def digest(self) -> bytes:
        """The same for the same rules, also in another version, and when a file was only touched."""
        digest = blake2b()
        for _, part in self._parts[: self._digested]:
            digest.update(part)
        digest.update(bytes(self._header)[: layouts.Rules.details_at.offset])
        return digest.digest()

    def write(self, table: Map) -> None:
        details = json.dumps(self.details).encode()
        self._header.details_at, self._header.details_size = self._size, len(details)
        with table.memory() as memory:
            for at, part in (*self._parts, (self._size, details), (0, bytes(self._header))):
                memory[at : at + len(part)] = part


class TableReader:
    """Reads a table in place."""

    def __init__(self, table: Map) -> None:
        self._memory = table.memory(mmap.ACCESS_READ)
        self._header = layouts.Rules.from_buffer_copy(self._memory)

    def _json(self, at: int, size: int) -> Any:
        return json.loads(self._memory[at : at + min(size, _MAX_METADATA)] or b"{}")

    def metadata(self) -> tuple[Any, Any]:
        header = self._header
        return self._json(header.metadata_at, header.metadata_size), self._json(header.details_at, header.details_size)

    def _find(self, layout: Any, at: int, address: Prefix) -> int:
        size = ctypes.sizeof(layout)
        lists = layout.from_buffer_copy(self._memory[at : at + size].ljust(size, b"\0"))
        return buckets.find(
            self._memory, lists.v4 if address.version == 4 else lists.v6, address.version, address.network
        )

    def tag(self, address: Prefix, section: int = 0) -> int:
        return self._find(layouts.Rules, section * layouts.SECTION_SIZE, address)

    def outgoing_tag(self, address: Prefix, slot: int) -> int:
        if not (at := self._header.destination_ports_at):
            return 0
        number = int.from_bytes(self._memory[at + slot : at + slot + 1], "little")
        return self._find(
            layouts.Destinations, self._header.destinations_at + number * ctypes.sizeof(layouts.Destinations), address
        )
