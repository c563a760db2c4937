"""Live entries and knock grants."""

from __future__ import annotations

import errno
import mmap
from collections.abc import Iterable
from typing import NamedTuple, Union

from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..errors import Error
from ..parsing.prefixes import BITS, Prefix
from ..rules.model import ALLOW, DENY
from ..rules.verdict import Finding
from .metadata import Metadata

Target = Union[Prefix, int]  # Or a port's slot.

# Stamps with a meaning. UNRECORDED is also what the first release writes.
EMPTY, UNRECORDED, RESTORED = range(3)
FULL = f"a filter holds {layouts.MAX_LIVE} live entries; put the rest in a list file, and reload"


class Entry(NamedTuple):
    """An allow and a deny of one target stand side by side, each until its own time."""

    allow_until: int = 0
    deny_until: int = 0

    def listing(self, time: int) -> int:
        return DENY if time < self.deny_until else ALLOW if time < self.allow_until else 0


Entries = dict[Target, Entry]


class Grant(NamedTuple):
    prefix: Prefix
    by: str
    until: int


def describe(target: Target) -> str:
    return str(target) if isinstance(target, Prefix) else f"port {target % 65536}:{'udp' if target >> 16 else 'tcp'}"


def read(loaded: KernelFilter) -> Entries:
    """Expired entries too."""
    entries: Entries = {}
    for key, value in loaded["live"].items().items():
        fields = layouts.Entry.from_buffer_copy(value)
        entries[layouts.prefix_of(key)] = Entry(fields.allow_until, fields.deny_until)
    if "ports" in loaded:
        with loaded["ports"].memory(mmap.ACCESS_READ) as memory:
            slots = (layouts.PortEntry * loaded["ports"].shape.entries).from_buffer_copy(memory)
        for slot, fields in enumerate(slots):
            if fields.allow_until or fields.deny_until:
                entries[slot] = Entry(fields.allow_until, fields.deny_until)
    return entries


def changed(before: Entries, targets: Iterable[Target], listing: int, duration: int | None) -> Entries:
    """With no listing, the targets are forgotten. Expired entries go too."""
    time = now()
    until = layouts.FOREVER if duration is None else time + duration
    after = {target: entry for target, entry in before.items() if entry.listing(time)}
    for target in targets:
        entry = after.pop(target, Entry())
        if listing == ALLOW and entry.deny_until > time:
            raise Error(f"{describe(target)} has a live deny, and on a tie Deny wins; `forget` it first")
        if listing == ALLOW:
            after[target] = entry._replace(allow_until=max(until, entry.allow_until))
        elif listing == DENY:  # A short ban must not erase a long one.
            after[target] = entry._replace(deny_until=max(until, entry.deny_until))
    _check_limits({target: entry for target, entry in after.items() if isinstance(target, Prefix)})
    return after


def without_timed_denies(before: Entries, targets: Iterable[Target]) -> Entries:
    after = dict(before)
    for target in targets:
        if target in after and after[target].deny_until != layouts.FOREVER:
            after[target] = after[target]._replace(deny_until=0)
    return changed(after, [], 0, None)


def _check_limits(entries: dict[Prefix, Entry]) -> None:
    if len(entries) > layouts.MAX_LIVE:
        raise Error(f"a filter holds {layouts.MAX_LIVE} live entries; put the rest in a list file, and reload")
    timed = {prefix for prefix, entry in entries.items() if layouts.FOREVER not in entry}
    lengths = {prefix.length for prefix in timed}
    for prefix in timed if len(lengths) > layouts.MAX_NESTING else ():
        if sum(prefix.widened(length) in timed for length in lengths if length <= prefix.length) > layouts.MAX_NESTING:
            raise Error(f"{prefix}: at most {layouts.MAX_NESTING} timed entries can lie inside each other; forget one")


def stamp(loaded: KernelFilter) -> int:
    """The filter only asks whether `any_live` is zero, so its value is free to say who wrote the entries last."""
    return int.from_bytes(loaded["any_live"].get(layouts.FIRST) or b"", "little")


def set_stamp(loaded: KernelFilter, value: int) -> None:
    loaded["any_live"].put(layouts.FIRST, value.to_bytes(8, "little"))


def fits(loaded: KernelFilter, target: Target) -> bool:
    """Only XDP has entries for ports."""
    return isinstance(target, Prefix) or "ports" in loaded


def put(loaded: KernelFilter, changes: Entries) -> None:
    """An empty Entry removes its target. The caller has set a stamp other than EMPTY."""
    for target, entry in sorted(changes.items(), key=_write_order):
        if not isinstance(target, Prefix):
            loaded["ports"].put(target.to_bytes(4, "little"), bytes(layouts.PortEntry(*entry)))
        elif not any(entry):
            loaded["live"].delete(layouts.prefix_key(target))
        else:
            try:
                loaded["live"].put(layouts.prefix_key(target), bytes(layouts.Entry(*entry, target.length)))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise Error(FULL) from None
                raise


def _write_order(change: tuple[Target, Entry]) -> tuple[bool, bool]:
    """Removals make room. Denies come before allows, so that no denied source passes halfway through."""
    entry = change[1]
    return any(entry), not entry.deny_until


def write(loaded: KernelFilter, before: Entries, after: Entries) -> None:
    loaded["any_live"].put(layouts.FIRST, (1).to_bytes(8, "little"))
    for target in before.keys() - after.keys():
        if isinstance(target, Prefix):
            loaded["live"].delete(layouts.prefix_key(target))
        else:
            loaded["ports"].put(target.to_bytes(4, "little"), bytes(layouts.PortEntry()))
    for target, entry in after.items():
        if before.get(target) == entry:
            continue
        if isinstance(target, Prefix):
            loaded["live"].put(
                layouts.prefix_key(target), bytes(layouts.Entry(**entry._asdict(), length=target.length))
            )
        else:
            loaded["ports"].put(target.to_bytes(4, "little"), bytes(layouts.PortEntry(**entry._asdict())))
    if not after:
        loaded["any_live"].put(layouts.FIRST, bytes(8))


def finding(entries: Entries, asked: Target) -> Finding | None:
    """What the live entries say of an address or a port."""
    around: list[Target] = [asked]
    if isinstance(asked, Prefix):
        around = [asked.widened(length) for length in range(asked.length, -1, -1)]
    time = now()
    for target in around:
        if target in entries and (listing := entries[target].listing(time)):
            return Finding(listing, f"the live {'deny' if listing == DENY else 'allow'} of {describe(target)}")
    return None


def _every_grant(loaded: KernelFilter, known: Metadata) -> dict[bytes, Grant | None]:
    """None for one that the filter ignores: its key or sequence is gone, or KnockWide= has changed."""
    found: dict[bytes, Grant | None] = {}
    for key, value in loaded["grants"].items().items() if "grants" in loaded else ():
        fields, prefix = layouts.Grant.from_buffer_copy(value), layouts.prefix_of(key)
        by = known.grantor(fields.grantor, wide=prefix.length < BITS[prefix.version])
        found[key] = Grant(prefix, by, fields.until) if by else None
    return found


def grants(loaded: KernelFilter, known: Metadata) -> list[Grant]:
    time = now()
    return sorted(grant for grant in _every_grant(loaded, known).values() if grant and time < grant.until)


def drop_void_grants(loaded: KernelFilter, known: Metadata) -> None:
    """Keeps them from coming back with their key."""
    for key, grant in _every_grant(loaded, known).items():
        if grant is None:
            loaded["grants"].delete(key)


def forget_grants(loaded: KernelFilter, known: Metadata, prefix: Prefix) -> bool:
    """Every grant that lets some of the prefix in."""
    found = [
        grant.prefix for grant in grants(loaded, known) if prefix.covers(grant.prefix) or grant.prefix.covers(prefix)
    ]
    for each in found:
        loaded["grants"].delete(layouts.prefix_key(each))
    return bool(found)
