"""Live entries and knock grants, as the kernel has them. Changes to entries go through the ledger."""

from __future__ import annotations

import errno
import mmap
from collections.abc import Collection, Iterable
from typing import NamedTuple, Union

from ..addresses import ports
from ..addresses.prefixes import BITS, Prefix
from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..errors import Error
from ..rules.model import ALLOW, DENY
from ..rules.verdict import Finding
from .metadata import Metadata

Subject = Union[Prefix, int]  # What an entry is about: a prefix, or a port's slot.

# Stamps with a meaning.
EMPTY, UNRECORDED, RESTORED = range(3)
_WIDE_GRANT = {4: 24, 6: 64}  # With KnockWide=.
FULL = f"a filter holds {layouts.MAX_LIVE} live entries; put the rest in a list file, and reload"


class Entry(NamedTuple):
    """An allow and a deny of one subject stand side by side, each until its own time."""

    allow_until: int = 0
    deny_until: int = 0

    def listing(self, time: int) -> int:
        return DENY if time < self.deny_until else ALLOW if time < self.allow_until else 0


Entries = dict[Subject, Entry]


class Grant(NamedTuple):
    prefix: Prefix
    by: str
    until: int


class Networks:
    """Prefixes that can be asked which of them cover another."""

    def __init__(self, prefixes: Iterable[Prefix]) -> None:
        self._prefixes = set(prefixes)
        self._lengths = {prefix.length for prefix in self._prefixes}

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def around(self, inner: Prefix) -> set[Prefix]:
        return self._prefixes.intersection(inner.widened(length) for length in self._lengths if length <= inner.length)


def describe(subject: Subject) -> str:
    return str(subject) if isinstance(subject, Prefix) else f"port {ports.describe(subject)}"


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


class View:
    """A filter's entries, looked up one at a time, as they will be once `changes` are written."""

    def __init__(self, loaded: KernelFilter, changes: Entries | None = None) -> None:
        self._loaded, self._changes = loaded, changes or {}

    def get(self, subject: Subject) -> Entry | None:
        if subject in self._changes:
            return self._changes[subject]
        if isinstance(subject, Prefix):
            value = self._loaded["live"].get(layouts.prefix_key(subject))
            fields = value and layouts.Entry.from_buffer_copy(value)
            if not fields or fields.length != subject.length:  # The trie answers with the longest match.
                return None
        elif "ports" in self._loaded and (value := self._loaded["ports"].get(subject.to_bytes(4, "little"))):
            fields = layouts.PortEntry.from_buffer_copy(value)
        else:
            return None
        return Entry(fields.allow_until, fields.deny_until)


def stamp(loaded: KernelFilter) -> int:
    """The filter only asks whether `any_live` is zero, so its value is free to say who wrote the entries last."""
    return int.from_bytes(loaded["any_live"].get(layouts.FIRST) or b"", "little")


def set_stamp(loaded: KernelFilter, value: int) -> None:
    loaded["any_live"].put(layouts.FIRST, value.to_bytes(8, "little"))


def fits(loaded: KernelFilter, subject: Subject) -> bool:
    """Only XDP has entries for ports."""
    return isinstance(subject, Prefix) or "ports" in loaded


def put(loaded: KernelFilter, changes: Entries) -> None:
    """An empty Entry removes its subject. The caller has set a stamp other than EMPTY."""
    for subject, entry in sorted(changes.items(), key=_write_order):
        if not isinstance(subject, Prefix):
            loaded["ports"].put(subject.to_bytes(4, "little"), bytes(layouts.PortEntry(*entry)))
        elif not any(entry):
            loaded["live"].delete(layouts.prefix_key(subject))
        else:
            try:
                loaded["live"].put(layouts.prefix_key(subject), bytes(layouts.Entry(*entry, subject.length)))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise Error(FULL) from None
                raise


def _write_order(change: tuple[Subject, Entry]) -> tuple[bool, bool]:
    """Removals make room. Denies come before allows, so that no denied source passes halfway through."""
    entry = change[1]
    return any(entry), not entry.deny_until


def finding(entries: Entries | View, asked: Subject) -> Finding | None:
    """What the live entries say of an address or a port."""
    around: list[Subject] = [asked]
    if isinstance(asked, Prefix):
        around = [asked.widened(length) for length in range(asked.length, -1, -1)]
    time = now()
    for subject in around:
        if (entry := entries.get(subject)) and (listing := entry.listing(time)):
            return Finding(listing, f"the live {'deny' if listing == DENY else 'allow'} of {describe(subject)}")
    return None


def _grant(key: bytes, value: bytes, known: Metadata) -> Grant | None:
    """None for one that the filter ignores: its key or sequence is gone, or KnockWide= has changed."""
    fields, prefix = layouts.Grant.from_buffer_copy(value), layouts.prefix_of(key)
    by = known.grantor(fields.grantor, wide=prefix.length < BITS[prefix.version])
    return Grant(prefix, by, fields.until) if by else None


def _every_grant(loaded: KernelFilter, known: Metadata) -> dict[bytes, Grant | None]:
    stored = loaded["grants"].items() if "grants" in loaded else {}
    return {key: _grant(key, value, known) for key, value in stored.items()}


def bans_around(loaded: KernelFilter, address: Prefix) -> list[Prefix]:
    """The widest is first."""
    view, around = View(loaded), map(address.widened, range(address.length + 1))
    return [prefix for prefix in around if (entry := view.get(prefix)) and entry.listing(now()) == DENY]


def grants_around(loaded: KernelFilter, known: Metadata, prefix: Prefix) -> list[Grant]:
    """The unexpired grants that cover the whole prefix."""
    lengths = (BITS[prefix.version], _WIDE_GRANT[prefix.version]) if "grants" in loaded else ()
    keys = [layouts.prefix_key(prefix.widened(length)) for length in lengths if length <= prefix.length]
    found = [_grant(key, value, known) for key in keys if (value := loaded["grants"].get(key))]
    return [grant for grant in found if grant and now() < grant.until]


def grants(loaded: KernelFilter, known: Metadata) -> list[Grant]:
    time = now()
    return sorted(grant for grant in _every_grant(loaded, known).values() if grant and time < grant.until)


def drop_void_grants(loaded: KernelFilter, known: Metadata) -> None:
    """Keeps them from coming back with their key."""
    for key, grant in _every_grant(loaded, known).items():
        if grant is None:
            loaded["grants"].delete(key)


def forget_grants(loaded: KernelFilter, known: Metadata, prefixes: Collection[Prefix]) -> set[Prefix]:
    """Remove every grant that admits a part of these prefixes. Returns the prefixes that had one."""
    found = [(prefix, grant) for prefix in prefixes for grant in grants_around(loaded, known, prefix)]
    if networks := Networks(prefix for prefix in prefixes if prefix.length < BITS[prefix.version]):
        found += [(prefix, grant) for grant in grants(loaded, known) for prefix in networks.around(grant.prefix)]
    for _, grant in found:
        loaded["grants"].delete(layouts.prefix_key(grant.prefix))
    return {prefix for prefix, _ in found}
