"""Finishes what a command that was killed left undone. The kernel's state shows it, so there is no journal."""

from __future__ import annotations

from collections.abc import Iterable

from ..bpf import backends
from ..enforce import live, metadata, openings
from ..enforce.stored import ledger
from ..enforce.targets.base import RunningFilter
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


def repair(found: Iterable[RunningFilter]) -> list[RunningFilter]:
    """The caller holds the lock, and has found these filters under it. Returns those that remain."""
    remaining: dict[object, RunningFilter] = {}
    for each in found:
        known = metadata.read(each.loaded)
        ledger.finish_interrupted(each.loaded)
        each = _attach_the_rest(each) if each.is_own else each
        place = (each.cgroup, known.origin.unit) if each.is_own and not each.target.is_locked else each.loaded.id
        if (other := remaining.get(place)) and other.loaded.id != each.loaded.id:
            older, each = sorted((other, each), key=lambda one: one.loaded.id)
            _merge(older, each)
        remaining[place] = each

    # The filters of one change get the same table, which names the table that it replaces in each of them.
    filters = list(remaining.values())
    for ahead in filters if len(filters) > 1 else ():
        replaced = metadata.read(ahead.loaded).replaced
        for each in filters:
            if each.is_own and replaced.get(each.loaded.label.name) == each.loaded["table"].id:
                openings.withdraw(each.loaded)
                each.loaded.swap(ahead.loaded["table"])
                openings.publish(each.loaded)
    return filters
