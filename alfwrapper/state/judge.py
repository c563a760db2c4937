"""A running filter's verdict, worked out from its state."""

from __future__ import annotations

from ..bpf import image
from ..bpf.kernel_filter import KernelFilter
from ..parsing.prefixes import Prefix
from ..rules import verdict
from ..rules.model import DENY, Policy
from ..rules.verdict import Finding, RuleFacts, Verdict
from . import live, metadata


class Judge:
    """`entries` stand in for the live ones, to try a change before it is made."""

    def __init__(self, loaded: KernelFilter, entries: live.Entries | None = None) -> None:
        self._metadata = metadata.read(loaded)
        self._entries = live.read(loaded) if entries is None else entries
        self._grants = live.grants(loaded, self._metadata)
        self._table = image.TableReader(loaded["table"])

    def listed(self, address: Prefix) -> Finding:
        if found := live.finding(self._entries, address):
            return found
        listing, number = divmod(self._table.tag(address), 64)
        rules = self._metadata.address_rules
        return Finding(listing, rules[number] if number < len(rules) else "a configured rule")

    def _port(self, slot: int) -> Finding:
        configured = (Finding(DENY, rule) for start, stop, rule in self._metadata.port_rules if start <= slot < stop)
        return live.finding(self._entries, slot) or next(configured, Finding())

    def __call__(self, address: Prefix, slot: int | None = None, via: str = "") -> Verdict:
        grant = next((f"a knock grant ({each.by})" for each in self._grants if each.prefix.covers(address)), "")
        port = None if slot is None else self._port(slot)
        return verdict.decide(self._metadata.outline, self.listed(address), via, grant, port)


def under(policy: Policy, entries: live.Entries, address: Prefix, slot: int | None = None, via: str = "") -> Verdict:
    """The verdict of rules that are not in force yet."""
    port = None if slot is None else live.finding(entries, slot) or verdict.configured_port(policy, slot)
    listed = live.finding(entries, address) or verdict.configured(policy, address)
    return verdict.decide(RuleFacts.of(policy), listed, via, "", port)
