"""Whether a change of rules opens anything that the new rules do not ask for in so many words."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..addresses.ports import Ports, representatives
from ..addresses.prefixes import BITS, Prefix
from . import ranges, strangers
from .model import DENY, NOT_LISTED, Policy
from .verdict import RuleFacts

_CONDITIONS = ("Interface", "MAC", "Filter")
_DROPPING = (*_CONDITIONS, "Deny", "DenyFile", "DenyPort", "Rate", "FlowRate")


class Stance(NamedTuple):
    """What one section does to strangers."""

    ports: str
    open_to: list[int]  # The IP versions in which nearly everyone passes the address rules.
    conditions: list[str]
    is_enforced: bool  # It drops something, and is no dry run.

    @classmethod
    def of(cls, ports: Ports | None, facts: RuleFacts, listing: Callable[[Prefix], int]) -> Stance:
        dropped = (DENY, NOT_LISTED) if facts.closed else (DENY,)
        open_to = [version for version in BITS if strangers.are_most(version, lambda a: listing(a) not in dropped)]
        drops = len(open_to) < len(BITS) or any(key in facts.quoted for key in _DROPPING)
        conditions = [key for key in _CONDITIONS if key in facts.quoted]
        return cls(str(ports or ""), open_to, conditions, drops and not facts.dry_run)


def _count(summary: Sequence[str], keys: str, words: str) -> int:
    """The rules with one of these keys that have one of these words, for every port."""
    rule = re.compile(rf"(?i)(\[[^]]*\] )?({keys})=(?!.*\bports?\b).*(?<![^\s,=])({words})(?![^\s,])")
    return sum(bool(rule.match(line)) for line in summary)


class Outline(NamedTuple):
    """As much of some rules as is needed to tell what a change opens. It is plain data, so that it can be stored."""

    sections: list[Stance]  # The plain one is first.
    times_said: int  # How many rules say that everyone may come in.
    limits_outgoing: bool  # Outgoing rules are enforced.
    closes_outgoing: bool  # A destination that they do not list is refused.

    @classmethod
    def from_parts(cls, sections: list[Stance], summary: Sequence[str], outgoing_dry_run: bool) -> Outline:
        allows, denies = (
            any(line.startswith(f"{key}=") for line in summary) for key in ("ConnectAllow", "ConnectDeny")
        )
        closes = (allows and not _count(summary, "ConnectAllow", "any")) or bool(_count(summary, "ConnectDeny", "any"))
        times_said = _count(summary, "Allow|Trust", r"any|0\.0\.0\.0/0|::/0")
        return cls(sections, times_said, (closes or denies) and not outgoing_dry_run, closes and not outgoing_dry_run)

    @classmethod
    def of(cls, policy: Policy) -> Outline:
        def stance(part: Policy) -> Stance:
            flat = ranges.of(part)
            return Stance.of(part.ports, RuleFacts.of(part), lambda each: flat[each.version].find(each.network) >> 6)

        return cls.from_parts(list(map(stance, policy.parts)), policy.summary, policy.outgoing_dry_run)

    @classmethod
    def from_json(cls, sections: Any, *rest: Any) -> Outline:
        return cls([Stance(*each) for each in sections], *rest)


def _outgoing(before: Outline, after: Outline, policy: Policy) -> Iterator[str]:
    if before.limits_outgoing and policy.outgoing and policy.outgoing_dry_run:
        yield "a dry run would stop enforcing the outgoing rules; leave it out, or use --force"
    elif before.closes_outgoing and not after.closes_outgoing and not policy.outgoing_closed:
        yield "these rules would let the service connect anywhere; keep a ConnectAllow=, or write ConnectAllow=any"


def _incoming(old: Stance, new: Stance, part: Policy, where: str, is_said: bool) -> Iterator[str]:
    said = [version for version in BITS if is_said and part.says_everyone(version)]
    if set(new.open_to) - {*old.open_to, *said}:
        fix = "" if part.says_everyone(4) or part.says_everyone(6) else "write Allow=any, "
        yield f"these rules would open {where} to everyone; keep the rule that closed it, {fix}or use --force"
    for key in (key for key in old.conditions if key not in new.conditions and not said):
        yield f"these rules would open {where} to what {key}= kept out; keep that rule, or use --force"
    if part.dry_run and not said:
        yield f"a dry run would stop enforcing the rules of {where}; leave it out, or use --force"


def unsaid(before: Outline, policy: Policy, slots: set[int] | None, is_typed: bool = False) -> Iterator[str]:
    """Each is a cause for refusing the change. `slots` are the ports that the rules are enforced on, if not all.

    In a file, an Allow=any that was there before says nothing new: a lost header only moves it to another section.
    """
    after = Outline.of(policy)
    earlier = {Ports.parse(each.ports): each for each in before.sections[1:]}
    later = dict(zip(policy.parts, after.sections))
    yield from _outgoing(before, after, policy)
    # Without slots, it tries one for each way in which the old and the new sections can meet.
    named = [*earlier, *(part.ports for part in policy.sections if part.ports)]
    for slot in sorted(representatives(named) if slots is None else slots):
        old = next((each for ports, each in earlier.items() if ports.covers(slot)), before.sections[0])
        new = later[part := policy.section(slot)]
        is_new = after.times_said > before.times_said or bool(part.ports and part.ports not in earlier)
        if old.is_enforced:
            where = f"port {ports}" if (ports := new.ports or old.ports) else "a closed port"
            yield from _incoming(old, new, part, where, is_typed or is_new)
