"""What the rules mean, in plain Python. The tests hold the kernel's filters against this."""

from __future__ import annotations

from typing import NamedTuple

from ..parsing.prefixes import Prefix
from .model import ALLOW, DENY, NOT_LISTED, Policy, Reads
from .table import RULES


class Finding(NamedTuple):
    """What the entries say of an address or a port, and which of them says it."""

    listing: int = NOT_LISTED
    rule: str = ""


class Verdict(NamedTuple):
    passes: bool
    why: str
    may_knock: bool = False


class RuleFacts(NamedTuple):
    """All that a verdict needs besides the entries. A running filter keeps it."""

    closed: bool
    knocks: bool
    dry_run: bool
    interfaces: list[str]
    quoted: dict[str, str]

    @classmethod
    def of(cls, policy: Policy) -> RuleFacts:
        return cls(policy.closed, policy.knocks, policy.dry_run, policy.interfaces, policy.quoted)


def configured(policy: Policy, address: Prefix) -> Finding:
    """The longest prefix decides, and on a tie Deny wins."""
    around = {address.widened(length).code for length in range(address.length + 1)}
    matches = [
        (code & 0xFF, entry.listing, -number)
        for number, entry in enumerate(policy.addresses)
        for code in around.intersection(entry.codes[address.version])
    ]
    if not matches:
        return Finding()
    length, listing, number = max(matches)
    entry, prefix = policy.addresses[-number], address.widened(length)
    if entry.file is None:
        return Finding(listing, f"{entry.rule} ({prefix})")
    return Finding(listing, f"{entry.path}:{entry.file.line_of(prefix)}: {prefix} ({entry.rule})")


def configured_port(policy: Policy, slot: int) -> Finding:
    return next((Finding(DENY, rule) for slots, rule in policy.ports if slot in slots), Finding())


def decide(facts: RuleFacts, address: Finding, via: str = "", grant: str = "", port: Finding | None = None) -> Verdict:
    """Without `via`, a pass names the interfaces that it depends on."""
    verdict = _first_packet(facts, address, via, grant, port)
    if facts.dry_run:
        return verdict if verdict.passes else Verdict(True, f"only in this dry run; else dropped by {verdict.why}")
    known = {Reads.INTERFACE: bool(via), Reads.PORT: port is not None or bool(address.listing)}
    unknown = [key for key, rule in RULES.items() if rule.is_condition and not known.get(rule.reads)]
    conditions = [facts.quoted[key] for key in unknown if key in facts.quoted]
    if verdict.passes and conditions:
        return Verdict(True, f"{verdict.why}; subject to {' and '.join(conditions)}")
    return verdict


def _first_packet(facts: RuleFacts, address: Finding, via: str, grant: str, port: Finding | None) -> Verdict:
    if via and facts.interfaces and via not in facts.interfaces:
        return Verdict(False, f"{facts.quoted['Interface']} (it arrives on {via})")
    for finding in (address, port):
        if finding and finding.listing:
            return Verdict(finding.listing == ALLOW, finding.rule)
    if grant:
        return Verdict(True, grant)
    if facts.knocks:
        return Verdict(False, "the default: no rule lists it, and it has not knocked", may_knock=True)
    if facts.closed:
        return Verdict(False, "the default: no rule lists it, and only what is allowed passes")
    return Verdict(True, "the default: no rule lists it, and only what is denied is dropped")
