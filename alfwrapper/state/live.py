"""Live entries and knock grants."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from typing import NamedTuple, Union

from ..errors import Error
from ..loading import layout
from ..loading.loaded import Loaded, now
from ..policy.model import ALLOW, DENY
from ..policy.prefixes import BITS, Prefix
from ..policy.verdict import Finding
from .notes import Notes

Target = Union[Prefix, int]  # Or a port's slot.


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


def read(loaded: Loaded) -> Entries:
    """Expired entries too."""
    entries: Entries = {
        layout.prefix_of(key): Entry(*layout.ENTRY.unpack(value)[:2]) for key, value in loaded["live"].items().items()
    }
    if "ports" in loaded:
        with loaded["ports"].memory(mmap.ACCESS_READ) as memory:
            slots = enumerate(layout.PORT_ENTRY.iter_unpack(memory[:]))
        entries.update({slot: Entry(*times) for slot, times in slots if times != (0, 0)})
    return entries


def changed(before: Entries, targets: Iterable[Target], listing: int, duration: int | None) -> Entries:
    """With no listing, the targets are forgotten. Expired entries go too."""
    time = now()
    until = layout.FOREVER if duration is None else time + duration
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
        if target in after and after[target].deny_until != layout.FOREVER:
            after[target] = after[target]._replace(deny_until=0)
    return changed(after, [], 0, None)


def _check_limits(entries: dict[Prefix, Entry]) -> None:
    if len(entries) > layout.MAX_LIVE:
        raise Error(f"a filter holds {layout.MAX_LIVE} live entries; put the rest in a list file, and reload")
    timed = {prefix for prefix, entry in entries.items() if layout.FOREVER not in entry}
    lengths = {prefix.length for prefix in timed}
    for prefix in timed if len(lengths) > layout.MAX_NESTING else ():
        if sum(prefix.widened(length) in timed for length in lengths if length <= prefix.length) > layout.MAX_NESTING:
            raise Error(f"{prefix}: at most {layout.MAX_NESTING} timed entries can lie inside each other; forget one")


def write(loaded: Loaded, before: Entries, after: Entries) -> None:
    loaded["any_live"].put(layout.FIRST, (1).to_bytes(8, "little"))
    for target in before.keys() - after.keys():
        if isinstance(target, Prefix):
            loaded["live"].delete(layout.prefix_key(target))
        else:
            loaded["ports"].put(target.to_bytes(4, "little"), bytes(layout.PORT_ENTRY.size))
    for target, entry in after.items():
        if before.get(target) == entry:
            continue
        if isinstance(target, Prefix):
            loaded["live"].put(layout.prefix_key(target), layout.ENTRY.pack(*entry, target.length))
        else:
            loaded["ports"].put(target.to_bytes(4, "little"), layout.PORT_ENTRY.pack(*entry))
    if not after:
        loaded["any_live"].put(layout.FIRST, bytes(8))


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


def _every_grant(loaded: Loaded, notes: Notes) -> dict[bytes, Grant | None]:
    """None for one that the filter ignores: its key or sequence is gone, or KnockWide= has changed."""
    found: dict[bytes, Grant | None] = {}
    for key, value in loaded["grants"].items().items() if "grants" in loaded else ():
        (until, grantor), prefix = layout.GRANT.unpack(value), layout.prefix_of(key)
        by, wide = notes.grantor(grantor), prefix.length < BITS[prefix.version]
        found[key] = Grant(prefix, by, until) if by and wide == notes.wide else None
    return found


def grants(loaded: Loaded, notes: Notes) -> list[Grant]:
    time = now()
    return sorted(grant for grant in _every_grant(loaded, notes).values() if grant and time < grant.until)


def drop_void_grants(loaded: Loaded, notes: Notes) -> None:
    """Keeps them from coming back with their key."""
    for key, grant in _every_grant(loaded, notes).items():
        if grant is None:
            loaded["grants"].delete(key)


def forget_grants(loaded: Loaded, notes: Notes, prefix: Prefix) -> bool:
    """Every grant that lets some of the prefix in."""
    found = [
        grant.prefix for grant in grants(loaded, notes) if prefix.covers(grant.prefix) or grant.prefix.covers(prefix)
    ]
    for each in found:
        loaded["grants"].delete(layout.prefix_key(each))
    return bool(found)
