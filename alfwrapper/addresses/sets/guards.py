"""Whether a fetched list may replace the last good copy."""

from __future__ import annotations

from ...errors import Error
from ..lists import AddressList
from ..prefixes import BITS, Prefix
from . import store
from .definition import Definition, Source, lost_from
from .store import Copy, State

# All of IPv4, and the part of IPv6 that public addresses come from.
_INTERNET = (Prefix(4, 0, 0), Prefix(6, 0x2000 << 112, 3))
_FEW = 10  # A family with fewer entries than this may come and go.


def _covered(entries: AddressList, space: Prefix) -> int:
    """How many addresses of the space the list holds."""
    bits, covered, position, space_end = BITS[space.version], 0, space.network, space.last + 1
    for code in sorted(entries.codes[space.version]):
        start = code >> 8
        end = min(start + (1 << bits - (code & 0xFF)), space_end)
        if end > max(start, position):
            covered += end - max(start, position)
            position = end
    return covered


def _covers_half(entries: AddressList, space: Prefix) -> bool:
    return 2 * _covered(entries, space) > space.last - space.network


def _shrinkage(new: AddressList, old: AddressList, known: State, ended: int) -> str:
    before = max(len(old), known.entries)  # The state has the number too, in case the copy is damaged.
    if 2 * (len(new) + ended) <= before:
        return f"the list shrank from {before:,} entries to {len(new):,}"
    for version, codes in old.codes.items():
        if len(codes) >= _FEW and not new.codes[version]:
            return f"the list lost all its {len(codes):,} IPv{version} entries"
    return ""


def _doubt(definition: Definition, source: Source, copy: Copy, new: AddressList, facts: State) -> str:
    stored = store.newest(definition, source)
    known, last = stored.state, stored.copy()
    if last == copy or facts.digest == known.digest:
        return ""
    old = (last or Copy(b"")).entries(stored.path)
    if not source.may_be_empty:
        if last is None and known.entries < 0 and (stored.exists or known.succeeded):
            return "the stored copy is damaged, so nothing shows whether the list has shrunk"
        if shrinkage := _shrinkage(new, old, known, len(copy.lapsed)):
            return shrinkage
    if facts.is_sentence and known.succeeded and not known.is_sentence:
        return "the download looks like a message that mentions an address, and not like a list"
    if last and known.entries >= 0 and copy.verdict not in ("", last.verdict):
        return f"the rows now carry the verdict {copy.verdict}, so a rule of the other kind would refuse them"
    for space in _INTERNET:
        if _covers_half(new, space) and not _covers_half(old, space):
            return f"the list covers half or more of the IPv{space.version} internet"
    if not known.succeeded and (lost := lost_from(store.last_selection(definition, source), source.selection)):
        return f"the set's {lost}, so the list may hold more than it did"
    return ""


def check(definition: Definition, source: Source, copy: Copy, facts: State, accept: bool) -> None:
    """Raises Error if the old copy must stay."""
    new = copy.entries("the fetched list")
    if not (new or copy.lapsed or source.may_be_empty):
        raise Error("it has no addresses; if that is normal, set MayBeEmpty=yes")
    for version, bits in BITS.items():
        if _covered(new, Prefix(version, 0, 0)) == 1 << bits:
            raise Error(f"the list covers every IPv{version} address; tell its publisher, or use another list")
    if not accept and (doubt := _doubt(definition, source, copy, new, facts)):
        raise Error(f"{doubt}; if that is right, run `alfwrapper update --accept {definition.name}`")
