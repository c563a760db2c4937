"""A running filter's verdict, worked out from its state."""

from __future__ import annotations

from functools import cached_property
from itertools import starmap

from ..addresses.prefixes import Prefix
from ..bpf import finding
from ..bpf.image import TableReader
from ..bpf.kernel_filter import KernelFilter
from ..bpf.opened import Opened
from ..kernel import links
from ..rules import strangers, verdict
from ..rules.model import DENY, TRUST, Policy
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

    def open_to_strangers(self, number: int) -> list[int]:
        """The IP versions in which nearly everyone passes a section now, by its rules or by a wide live entry."""
        section, has_entries = self.metadata.sections[number], live.stamp(self._loaded) != live.EMPTY

        def listing(address: Prefix) -> int:
            entry = live.finding(self._entries, address.widened(strangers.LONGEST)) if has_entries else None
            return verdict.with_live(Finding(self._table.tag(address, number) >> 6), entry).listing

        stance = Stance.of(section.ports, section.facts, listing)
        return [] if stance.conditions else stance.open_to

    def _port(self, slot: int) -> Finding:
        configured = (Finding(DENY, rule) for start, stop, rule in self.metadata.port_rules if start <= slot < stop)
        return live.finding(self._entries, slot) or next(configured, Finding())

    def __call__(self, address: Prefix, slot: int | None = None, via: str = "") -> Verdict:
        exempt = self._on_machine(address, slot, via) if self._loaded.is_machine else None
        return exempt or self.by_own_rules(address, slot, via)

    def by_own_rules(self, address: Prefix, slot: int | None = None, via: str = "") -> Verdict:
        """For the machine, as if no other filter had opened the port."""
        section = self.metadata.section(slot)
        grants = live.grants_around(self._loaded, self.metadata, address)
        grant = next((f"a knock grant ({each.by})" for each in grants if each.by in section.grantors.values()), "")
        port = None if slot is None else self._port(slot)
        return verdict.decide(section.facts, self.listed(address, slot), via, grant, port)

    @cached_property
    def _opened(self) -> Opened:
        return Opened.read(self._loaded.maps)

    def _trusts(self, address: Prefix, slot: int | None, via: str) -> bool:
        trusted = self.metadata.section(slot).facts.trusted_interfaces
        return self.listed(address, slot).listing == TRUST or links.spelled_as_in(via, trusted) in trusted

    def _on_machine(self, address: Prefix, slot: int | None, via: str) -> Verdict | None:
        """None if the machine's own rules decide."""
        if via == "lo" or (not via and links.is_local(address.packed)):
            return Verdict(True, "loopback, which is always open")
        if slot is None or not (numbers := self._opened.on_slot(slot)):
            return None
        openers = [each for each in finding.every(0) if each.id in numbers]
        ban = live.finding(self._entries, address)
        is_banned = ban and ban.listing == DENY and not self._trusts(address, slot, via)
        if ban and is_banned and not all(Judge(each, {})._trusts(address, slot, via) for each in openers):
            return verdict.decide(self.metadata.section(slot).facts._replace(interfaces=[]), ban)
        return Verdict(True, f"the rules of {' and '.join(each.label.name for each in openers)} decide on this port")

    def outgoing(self, destination: Prefix, slot: int) -> Verdict:
        found = _finding(self._table.outgoing_tag(verdict.reached(destination), slot), self.metadata.outgoing_rules)
        is_closed = "ConnectAllow" in self.metadata.plain.quoted
        return verdict.decide_outgoing(found, is_closed, self.metadata.outgoing_dry_run)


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
