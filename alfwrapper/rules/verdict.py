"""What the rules mean, in plain Python. The tests hold the kernel's filters against this."""

from __future__ import annotations

from typing import NamedTuple

from ..addresses.prefixes import Prefix
from ..kernel import links
from .model import ALLOW, DENY, NOT_LISTED, TRUST, Addresses, Policy, Reads
from .table import RULES


class Finding(NamedTuple):
    """What the entries say of an address or a port, and which of them says it."""

    listing: int = NOT_LISTED
    rule: str = ""


class Verdict(NamedTuple):
    passes: bool
    why: str
    may_knock: bool = False
    denial: str = ""  # The entry that keeps it out, or would but for a dry run.


class RuleFacts(NamedTuple):
    """All that a verdict needs besides the entries. A running filter keeps it."""

    closed: bool
    knocks: bool
    dry_run: bool
    interfaces: list[str]
    quoted: dict[str, str]
    trusted_interfaces: tuple[str, ...] = ()

    @classmethod
    def of(cls, policy: Policy) -> RuleFacts:
        trusted = tuple(policy.trusted_interfaces)
        return cls(policy.closed, policy.knocks, policy.dry_run, policy.interfaces, policy.quoted, trusted)

    @property
    def admits_some(self) -> bool:
        """Whether a rule lets anyone in, where the default is to let nobody in."""
        return self.knocks or not self.quoted.keys().isdisjoint(("Allow", "AllowFile", "Trust", "TrustInterface"))


def _longest_match(entries: list[Addresses], address: Prefix) -> Finding:
    """Trust comes first. Then the longest prefix decides, and on a tie Deny wins."""
    around = address.codes_around()
    matches = [
        (entry.listing == TRUST, code & 0xFF, entry.listing, -number)
        for number, entry in enumerate(entries)
        for code in around.intersection(entry.codes[address.version])
    ]
    if not matches:
        return Finding()
    _, length, listing, number = max(matches)
    entry, prefix = entries[-number], address.widened(length)
    if entry.locate is None:
        return Finding(listing, f"{entry.rule} ({prefix})")
    return Finding(listing, f"{entry.locate(prefix)}: {prefix} ({entry.rule})")


def configured(policy: Policy, address: Prefix) -> Finding:
    """`policy` is the section that holds for the port."""
    return _longest_match(policy.addresses, address)


def configured_port(policy: Policy, slot: int) -> Finding:
    return next((Finding(DENY, rule) for slots, rule in policy.denied_ports if slot in slots), Finding())


def with_live(listed: Finding, live: Finding | None) -> Finding:
    """A live entry comes before every configured one but Trust=."""
    return live if live and listed.listing != TRUST else listed


def _in_dry_run(verdict: Verdict, action: str) -> Verdict:
    why = f"only in this dry run; else {action} by {verdict.why}"
    return verdict if verdict.passes else Verdict(True, why, denial=verdict.denial)


def _by_entry(found: Finding) -> Verdict:
    return Verdict(True, found.rule) if found.listing == ALLOW else Verdict(False, found.rule, denial=found.rule)


def decide(facts: RuleFacts, address: Finding, via: str = "", grant: str = "", port: Finding | None = None) -> Verdict:
    """Without `via`, a verdict names the interfaces that it depends on."""
    via = links.spelled_as_in(links.spelled_as_in(via, facts.interfaces), facts.trusted_interfaces)
    if via in facts.trusted_interfaces:
        address = Finding(TRUST, f"{facts.quoted['TrustInterface']} (it arrives on {via})")
    verdict = _first_packet(facts, address, via, grant, port)
    if facts.dry_run:
        return _in_dry_run(verdict, "dropped")
    if not verdict.passes and not via and facts.trusted_interfaces:
        return verdict._replace(why=f"{verdict.why}; unless it arrives on {' or '.join(facts.trusted_interfaces)}")
    known = {Reads.INTERFACE: bool(via), Reads.PORT: port is not None or bool(address.listing)}
    unknown = [key for key, rule in RULES.items() if rule.is_condition and not known.get(rule.reads)]
    conditions = [
        facts.quoted[key] for key in (["Filter"] if address.listing == TRUST else unknown) if key in facts.quoted
    ]
    if verdict.passes and conditions:
        return Verdict(True, f"{verdict.why}; subject to {' and '.join(conditions)}")
    return verdict


def _first_packet(facts: RuleFacts, address: Finding, via: str, grant: str, port: Finding | None) -> Verdict:
    if address.listing == TRUST:
        return Verdict(True, address.rule)
    if via and facts.interfaces and via not in facts.interfaces:
        return Verdict(False, f"{facts.quoted['Interface']} (it arrives on {via})")
    for finding in (address, port):
        if finding and finding.listing:
            return _by_entry(finding)
    if grant:
        return Verdict(True, grant)
    if facts.knocks:
        return Verdict(False, "the default: no rule lists it, and it has not knocked", may_knock=True)
    if facts.closed:
        return Verdict(False, "the default: no rule lists it, and only what is allowed passes")
    return Verdict(True, "the default: no rule lists it, and only what is denied is dropped")


def reached(destination: Prefix) -> Prefix:
    """The kernel takes 0.0.0.0 and :: for this machine."""
    loopback = 0x7F000001 if destination.version == 4 else 1
    return destination if destination.network else destination._replace(network=loopback)


def decide_outgoing(destination: Finding, closed: bool, dry_run: bool) -> Verdict:
    if destination.listing:
        verdict = _by_entry(destination)
    elif closed:
        verdict = Verdict(False, "the default: no rule lists it, and only what ConnectAllow= lists can be reached")
    else:
        verdict = Verdict(True, "the default: no rule lists it, and only what ConnectDeny= lists is refused")
    return _in_dry_run(verdict, "refused") if dry_run else verdict


def outgoing(policy: Policy, destination: Prefix, slot: int) -> Verdict:
    entries = [entry for entry in policy.outgoing if entry.ports is None or entry.ports.covers(slot)]
    return decide_outgoing(
        _longest_match(entries, reached(destination)), policy.outgoing_closed, policy.outgoing_dry_run
    )
