"""Rules that would let everyone in without saying so. A line that is missing or empty must never open anything."""

from __future__ import annotations

from collections.abc import Iterator

from ..addresses.ports import Ports, describe
from . import strangers
from .model import ALLOW, DENY, EVERYONE, Addresses, Policy, Setting
from .table import RULES, SECTIONS

_WHOLE = {4: "0.0.0.0/0", 6: "::/0"}


def _first_rule(part: Policy) -> str:
    return next(rule for key, rule in part.quoted.items() if key != SECTIONS.key and not RULES[key].is_outgoing)


def _denying_all(entries: list[Addresses], version: int) -> list[Addresses]:
    return [each for each in entries if each.listing == DENY and EVERYONE in each.codes[version]]


def _one_family_denied(entries: list[Addresses], key: str) -> Iterator[str]:
    for version, other in ((4, 6), (6, 4)):
        both = {each.ports for each in _denying_all(entries, other)}
        allowed = any(each.listing == ALLOW and EVERYONE in each.codes[other] for each in entries)
        for entry in _denying_all(entries, version) if None not in both and not allowed else ():
            if entry.ports not in both:
                fix = f"write {key}Deny=any, or add {key}Allow={'any' if key else _WHOLE[other]}"
                yield f"{entry.rule}: this leaves IPv{other} open; {fix}"


def _in_section(part: Policy, plain: Policy) -> Iterator[str]:
    for entry in (*part.addresses, *part.outgoing):
        if entry.locate and entry.listing != DENY and (prefix := strangers.covering(entry.codes)):
            yield f"{entry.locate(prefix)}: {strangers.in_a_list(prefix)}"
    for said in filter(None, map(part.says_everyone, _WHOLE)) if part.knocks else ():
        yield f"{said.rule}: this lets everyone in without a knock; remove it, or narrow it to those who need none"
    if part.closed or part.denies_any:
        return
    yield from _one_family_denied(part.addresses, "")
    if part.filters_incoming and not part.can_drop and not part.xdp:
        yield f"{_first_rule(part)}: trust alone keeps nobody out; add Deny=any to admit only these, or else Allow=any"
    restricts = plain.knocks or plain.addresses or (plain.interfaces and not part.interfaces)
    if part.ports and (restricts or (plain.macs and not part.macs) or not part.can_drop):
        cause = f"the section for port {part.ports} has no Allow= or knock of its own, so everyone would get in"
        place = _first_rule(part) if part.quoted else plain.quoted[SECTIONS.key]
        yield f"{place}: {cause}; add the addresses that it is for, or else Allow=any"


def _in_gap(policy: Policy, gap: Setting) -> Iterator[str]:
    ports = Ports.parse(gap.ports) if gap.ports else None
    part = next((each for each in policy.parts if each.ports == ports), None)
    if gap.key == "ConnectAllow" and not policy.outgoing_closed:
        yield f"{gap.place}: with this empty, every destination is allowed; fill it in, or write ConnectAllow=any"
    elif gap.key and (gap.key in ("Allow", "AllowFile") or RULES[gap.key].is_knock):
        if not policy.xdp and not (part and part.drops_strangers):
            yield f"{gap.place}: with {gap.key}= empty, no rule says who may get in; fill it in, or write Allow=any"
    elif not gap.key and not (part and (part.filters_incoming or part.outgoing)):
        yield f"{gap.place}: this section has no rules; add one, such as Allow=any to open it, or remove its header"


def openings(policy: Policy, gaps: list[Setting]) -> Iterator[str]:
    """Each is a cause for refusing the rules, with the line that would say what is meant."""
    yield from policy.doubts
    for gap in sorted(gaps, key=lambda gap: not gap.key):
        yield from _in_gap(policy, gap)
    for part in policy.parts:
        yield from _in_section(part, policy)
    if not policy.outgoing_closed:
        yield from _one_family_denied(policy.outgoing, "Connect")
    for part in policy.sections if policy.slots else ():
        for word in (w for w in str(part.ports).split() if not any(map(Ports.parse(w).covers, policy.slots or ()))):
            served = " ".join(map(describe, sorted(policy.slots or ())))
            yield f"{_first_rule(part)}: this is for port {word}, but the sockets have {served}; correct the port"
