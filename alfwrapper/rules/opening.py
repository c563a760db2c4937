"""Whether new rules would open a closed port to everyone."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..addresses.ports import Ports, representatives
from ..addresses.prefixes import Prefix
from . import ranges
from .model import DENY, NOT_LISTED, Policy

# Addresses spread evenly over the public space of each family. Rules can say "everyone" in many ways, such as
# Allow=any, two halves, or a list that holds 0.0.0.0/0, so they are judged by what they do to these.
_STRANGERS = {
    4: [Prefix(4, 0x0135_79BD + step * 0x0377_1357, 32) for step in range(64)],
    6: [Prefix(6, (0x2001_3579 + step * 0x7F_1357) << 96 | 0x9BD, 128) for step in range(64)],
}


class Admission(NamedTuple):
    """Whom some rules admit, be they in files or in a running filter. The functions take a slot."""

    sections: list[Ports]
    is_closed: Callable[[int], bool]
    listing: Callable[[int, Prefix], int]

    @classmethod
    def of(cls, policy: Policy) -> Admission:
        return cls(
            [each.ports for each in policy.sections if each.ports],
            lambda slot: policy.section(slot).closed,
            lambda slot, address: ranges.of(policy.section(slot))[address.version].find(address.network) >> 6,
        )

    def admits_most(self, slot: int, version: int) -> bool:
        dropping, strangers = (DENY, NOT_LISTED) if self.is_closed(slot) else (DENY,), _STRANGERS[version]
        return sum(self.listing(slot, stranger) not in dropping for stranger in strangers) > len(strangers) * 3 // 4


def _says_everyone(section: Policy, version: int) -> bool:
    """In a rule itself, and not in a list or a set. 0 is the code of /0."""
    return any(each.listing != DENY and not each.locate and 0 in each.codes[version] for each in section.addresses)


def first_opened(before: Admission, policy: Policy, slots: set[int] | None, unless_said: bool) -> int | None:
    """Without `slots`, it tries one for each way in which the old and the new sections can meet."""
    after = Admission.of(policy)
    for slot in sorted(representatives([*before.sections, *after.sections]) if slots is None else slots):
        for version in () if policy.xdp else _STRANGERS:  # A block list is open to begin with.
            is_opened = after.admits_most(slot, version) and not before.admits_most(slot, version)
            if is_opened and not (unless_said and _says_everyone(policy.section(slot), version)):
                return slot
    return None
