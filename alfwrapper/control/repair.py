"""Finishes what a command that was killed left undone. The kernel's state shows it, so there is no journal."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

from ..bpf import backends
from ..enforce import live, metadata, openings
from ..enforce.stored import ledger
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..kernel import cgroups


def _attach_the_rest(each: RunningFilter) -> RunningFilter:
    """`attach` or `detach` stopped between two of a cgroup's programs. Its rules had passed all checks."""
    for attachment in each.loaded.attachments:
        if not attachment.is_whole and cgroups.exists(attachment.path, attachment.id):
            backends.for_cgroup().attach_cgroup(each.loaded, attachment.open(), attachment.guard)
            each = each.again()
    return each


def _merge(older: RunningFilter, newer: RunningFilter) -> None:
    """Two filters have the same rules' place on a cgroup, and a packet must pass both. No ban of either is lost."""
    present = live.read(newer.loaded)
    entries = {
        subject: live.Entry(*map(max, entry, present.get(subject, live.Entry())))
        for subject, entry in live.read(older.loaded).items()
    }
    if entries:
        live.set_stamp(newer.loaded, live.UNRECORDED)
        live.put(newer.loaded, entries)
    openings.withdraw(older.loaded)
    older.target.detach(older.loaded)
    openings.publish(newer.loaded)


def _with_entries_of(each: RunningFilter, known: metadata.Metadata) -> AbstractContextManager[None]:
    """Gives a C filter the Set= entries of a table, which must be in force when the block ends."""
    if not each.loaded.label.own_filter:
        return nullcontext()
    from ..bpf.own_filter import reloading
    from . import as_loaded

    return reloading(each.loaded, as_loaded.read(known))


def _resume(each: RunningFilter, known: metadata.Metadata) -> None:
    """A change of Set= was killed together with its child. If a file has changed since, only a reload can help."""
    from ..bpf.own_maps import read_pause

    if read_pause(each.loaded["pause"])[0]:
        with suppress(Error), _with_entries_of(each, known):
            pass


def repair(found: Iterable[RunningFilter]) -> list[RunningFilter]:
    """The caller holds the lock, and has found these filters under it. Returns those that remain."""
    remaining: dict[object, RunningFilter] = {}
    for each in found:
        known = metadata.read(each.loaded)
        ledger.finish_interrupted(each.loaded)
        if each.is_own and each.loaded.label.own_filter and "pause" in each.loaded:
            _resume(each, known)
        each = _attach_the_rest(each) if each.is_own else each
        place = (each.cgroup, known.origin.unit) if each.is_own and not each.target.is_locked else each.loaded.id
        if (other := remaining.get(place)) and other.loaded.id != each.loaded.id:
            older, each = sorted((other, each), key=lambda one: one.loaded.id)
            _merge(older, each)
        remaining[place] = each

    # The filters of one change get the same table, which names the table that it replaces in each of them.
    filters = list(remaining.values())
    for ahead in filters if len(filters) > 1 else ():
        known = metadata.read(ahead.loaded)
        for each in filters:
            if each.is_own and known.replaced.get(each.loaded.label.name) == each.loaded["table"].id:
                entries_changed = None
                with suppress(Error):  # It then keeps its old rules whole, until a reload.
                    entries_changed = _with_entries_of(each, known)
                if entries_changed:
                    with entries_changed:
                        openings.withdraw(each.loaded)
                        each.loaded.swap(ahead.loaded["table"])
                    openings.publish(each.loaded)
    return filters
