"""A running filter's verdict, worked out from its state."""

from __future__ import annotations

from itertools import starmap

from ..addresses.prefixes import Prefix
from ..bpf.image import TableReader
from ..bpf.kernel_filter import KernelFilter
from ..rules import verdict
from ..rules.model import DENY, Policy
from ..rules.opening import Outline, Stance
from ..rules.verdict import Finding, RuleFacts, Verdict
from . import live, metadata


def _finding(tag: int, rules: list[str]) -> Finding:
    listing, number = divmod(tag, 64)
    return Finding(listing, rules[number] if number < len(rules) else "a configured rule")


class Judge:
    """`entries` stand in for the live ones, to try a change before it is made."""

    def __init__(self, loaded: KernelFilter, entries: live.Entries | live.View | None = None) -> None:
        self.metadata = metadata.read(loaded)
        self._entries = live.View(loaded) if entries is None else entries
        self._loaded = loaded
        self._table = TableReader(loaded["table"])

    def listed(self, address: Prefix, slot: int | None = None) -> Finding:
        number = self.metadata.section_number(slot)
        configured = _finding(self._table.tag(address, number), self.metadata.sections[number].address_rules)
        return verdict.with_live(configured, live.finding(self._entries, address))

    def outline(self) -> Outline:
        def stance(number: int, section: metadata.Section) -> Stance:
            return Stance.of(section.ports, section.facts, lambda address: self._table.tag(address, number) >> 6)

        known = self.metadata
        return Outline.from_parts([*starmap(stance, enumerate(known.sections))], known.summary, known.outgoing_dry_run)

    def _port(self, slot: int) -> Finding:
        configured = (Finding(DENY, rule) for start, stop, rule in self.metadata.port_rules if start <= slot < stop)
        return live.finding(self._entries, slot) or next(configured, Finding())

    def __call__(self, address: Prefix, slot: int | None = None, via: str = "") -> Verdict:
        section = self.metadata.section(slot)
        grants = live.grants_around(self._loaded, self.metadata, address)
        grant = next((f"a knock grant ({each.by})" for each in grants if each.by in section.grantors.values()), "")
        port = None if slot is None else self._port(slot)
        return verdict.decide(section.facts, self.listed(address, slot), via, grant, port)

    def outgoing(self, destination: Prefix, slot: int) -> Verdict:
        found = _finding(self._table.outgoing_tag(verdict.reached(destination), slot), self.metadata.outgoing_rules)
        facts = self.metadata.sections[0].facts
        return verdict.decide_outgoing(found, "ConnectAllow" in facts.quoted, self.metadata.outgoing_dry_run)


def under(
    policy: Policy, entries: live.Entries | live.View, address: Prefix, slot: int | None = None, via: str = ""
) -> Verdict:
    """The verdict of rules that are not in force yet."""
    section = policy.section(slot)
    port = None if slot is None else live.finding(entries, slot) or verdict.configured_port(section, slot)
    listed = verdict.with_live(verdict.configured(section, address), live.finding(entries, address))
    result = verdict.decide(RuleFacts.of(section), listed, via, "", port)
    can_knock = section.keys or section.sequence or section.source_ports  # Its keys may all have been deleted.
    return result if can_knock else result._replace(may_knock=False)
