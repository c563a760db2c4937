"""The destinations that outgoing rules have refused, or in a dry run would have."""

from __future__ import annotations

from ..addresses.ports import SLOTS
from ..addresses.prefixes import Prefix
from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter


def refused(loaded: KernelFilter) -> dict[tuple[Prefix, int], int]:
    """How often, by address and slot. The most recent 4,096 are kept."""
    found = {}
    for key, count in loaded["refusals"].items().items() if "refusals" in loaded else ():
        fields = layouts.Destination.from_buffer_copy(key)
        found[layouts.address_of(fields.address), fields.slot % SLOTS] = int.from_bytes(count, "little")
    return found
