"""Refused destinations for `status`, and the rules that would allow them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..addresses.ports import SLOTS, UDP, Ports
from ..addresses.prefixes import Prefix
from ..bpf import layouts
from ..bpf.image import TableReader
from ..bpf.kernel_filter import KernelFilter
from ..enforce.metadata import Metadata
from ..rules import verdict
from ..rules.model import ALLOW, DENY

_ADDRESSES_PER_LINE = 6


def _refused(loaded: KernelFilter) -> Iterator[tuple[tuple[Prefix, int], int]]:
    """Each address and slot, and how often it was refused. The most recent 4,096 are kept."""
    for key, count in loaded["refusals"].items().items() if "refusals" in loaded else ():
        fields = layouts.Destination.from_buffer_copy(key)
        yield (layouts.address_of(fields.address), fields.slot % SLOTS), int.from_bytes(count, "little")


def _allow_lines(slots_by_address: dict[Prefix, set[int]]) -> list[str]:
    """Addresses share a line only if they need the same ports, so the lines allow nothing more."""
    groups: dict[Ports, list[Prefix]] = {}
    for address, slots in sorted(slots_by_address.items()):
        groups.setdefault(Ports.of(range(slot, slot + 1) for slot in slots), []).append(address)
    return [
        f"ConnectAllow={' '.join(map(str, addresses[start : start + _ADDRESSES_PER_LINE]))} port {ports}"
        for ports, addresses in sorted(groups.items())
        for start in range(0, len(addresses), _ADDRESSES_PER_LINE)
    ]


def describe(loaded: KernelFilter, known: Metadata) -> dict[str, Any]:
    """The fields of `status --json`. What the rules have come to allow since is left out."""
    table, is_closed = TableReader(loaded["table"]), "ConnectAllow" in known.sections[0].facts.quoted
    rows = []
    wanted: dict[Prefix, set[int]] = {}
    for (given, slot), count in sorted(_refused(loaded)):
        address = verdict.reached(given)
        listing, number = divmod(table.outgoing_tag(address, slot), 64)
        # Nothing is sent to port 0. The C library connects to it only to choose a source address.
        if slot % UDP == 0 or listing == ALLOW or not (listing == DENY or is_closed):
            continue
        rule = None
        if listing == DENY:
            rule = known.outgoing_rules[number] if number < len(known.outgoing_rules) else "a configured rule"
        protocol = "udp" if slot >= UDP else "tcp"
        rows.append({"address": str(address), "port": slot % UDP, "protocol": protocol, "count": count, "rule": rule})
        # Pasting must not undo a block list. To deny `any` only says that the rest is closed.
        if rule is None or rule.endswith(("ConnectDeny=any", "--connect-deny any")):
            wanted.setdefault(address, set()).add(slot)
    return {"refused_destinations": rows, "suggested_rules": _allow_lines(wanted)}
