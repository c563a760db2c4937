"""Whether new rules would open a closed port to everyone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Callable

from ..addresses.ports import representatives
from ..addresses.prefixes import Prefix
from ..bpf.image import TableImage
from ..enforce.judge import Judge
from ..enforce.running import RunningFilter
from .model import DENY, NOT_LISTED, Policy

# Addresses spread evenly over the public space of each family. Rules can say "everyone" in many ways, such as
# Allow=any, two halves, or a list that holds 0.0.0.0/0, so they are judged by what they do to these.
_STRANGERS = (
    [Prefix(4, 0x0135_79BD + step * 0x0377_1357, 32) for step in range(64)],
    [Prefix(6, (0x2001_3579 + step * 0x7F_1357) << 96 | 0x9BD, 128) for step in range(64)],
)


def _admits_most(strangers: list[Prefix], closed: bool, listing: Callable[[Prefix], int]) -> bool:
    dropping = (DENY, NOT_LISTED) if closed else (DENY,)
    return sum(listing(stranger) not in dropping for stranger in strangers) > len(strangers) * 3 // 4


def _slots(running: RunningFilter, judge: Judge, policy: Policy) -> Iterable[int]:
    """A slot for each way in which the old and the new sections can meet."""
    if not running.target.covers_future_ports:
        return {entry.slot for entry in running.listeners}
    named = [*(each.ports for each in judge.metadata.sections), *(each.ports for each in policy.sections)]
    return representatives(filter(None, named))


def opens_to_everyone(running: RunningFilter, policy: Policy, image: TableImage) -> bool:
    judge = Judge(running.loaded, {})

    def opens(slot: int, strangers: list[Prefix]) -> bool:
        section, ranges = policy.section(slot), image.ranges(slot)[strangers[0].version]
        if not _admits_most(strangers, section.closed, lambda stranger: ranges.find(stranger.network) >> 6):
            return False
        was_closed = judge.metadata.section(slot).facts.closed
        return not _admits_most(strangers, was_closed, lambda stranger: judge.listed(stranger, slot).listing)

    if policy.xdp:  # A block list is open to begin with.
        return False
    return any(opens(slot, strangers) for slot in _slots(running, judge, policy) for strangers in _STRANGERS)
