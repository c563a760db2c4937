"""Keeps a command from locking out the SSH connection that it is run from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Callable, NamedTuple

from ..addresses import prefixes, values
from ..addresses.ports import Ports
from ..enforce.targets.base import Connection, Target
from ..errors import Error, say
from ..kernel import links
from ..kernel.processes import lineage
from ..rules import verdict
from ..rules.model import TRUST, Policy, Reads, Rule
from ..rules.verdict import Verdict

if TYPE_CHECKING:
    from ..enforce.running import RunningFilter

Judge = Callable[[prefixes.Prefix, int, str], Verdict]  # From the client, the port and the interface.


class Session(NamedTuple):
    client: prefixes.Prefix
    port: int

    @property
    def interface_names(self) -> tuple[str, ...]:
        """A rule may use any of the names of the interface that it arrives on."""
        link = links.by_name(links.towards(self.client.packed) or "")
        return link.names if link else ("an unknown interface",)

    def best_verdict(self, judge: Callable[[str], Verdict]) -> Verdict:
        """`judge` takes an interface's name."""
        return max(map(judge, self.interface_names), key=lambda result: (result.passes, result.may_knock))

    def refusal(self, why: str) -> Error:
        fix = f"add Trust={self.client}, or use --force"
        return Error(f"this would lock out your SSH connection from {self.client}: {why}; {fix}")


def _variable() -> str:
    """sudo clears the environment, so the processes above it are asked too."""
    if "SSH_CONNECTION" in os.environ:
        return os.environ["SSH_CONNECTION"]
    for pid in lineage(os.getppid()):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            for entry in file.read().split(b"\0"):
                if entry.startswith(b"SSH_CONNECTION="):
                    return entry.partition(b"=")[2].decode(errors="replace")
    return ""


def session() -> Session | None:
    try:
        client, _, _, port = _variable().split()
        return Session(prefixes.parse_address(client), int(port))
    except ValueError:
        return None


def _check_rules(current: Session, section: Policy, is_proven: Callable[[Rule], bool]) -> Verdict:
    """`is_proven` picks the rules that this connection is known to have passed."""
    listed = verdict.configured(section, current.client)
    is_trusted = listed.listing == TRUST or not set(current.interface_names).isdisjoint(section.trusted_interfaces)
    for key, rule in section.rules.items():
        needs_the_packet = rule.is_condition and rule.reads == Reads.PACKET
        applies = not section.dry_run and (key == "Filter" or not is_trusted)
        if needs_the_packet and applies and not is_proven(rule):
            fix = f"add Trust={current.client}" if key != "Filter" else "try --dry-run"
            raise Error(f"{section.quoted[key]}: this may lock out your SSH connection; {fix}, or add --force")
    return current.best_verdict(partial(verdict.decide, verdict.RuleFacts.of(section), listed))


def _require_passage(current: Session, result: Verdict) -> None:
    """A client that may knock is not locked out."""
    if not result.passes and not result.may_knock:
        raise current.refusal(f"it is dropped by {result.why}")


def _remind_to_knock(current: Session) -> None:
    say(f"your next login from {current.client} must knock; try it before you close this one")


def check_socket(policy: Policy, ports: set[int]) -> None:
    """For rules that are about to be put on these TCP ports."""
    current = session()
    if current is not None and current.port in ports:
        result = _check_rules(current, policy.section(current.port), lambda rule: False)
        _require_passage(current, result)
        if result.may_knock:
            _remind_to_knock(current)


def check_change(current: Session, targets: Sequence[Target], judge: Judge) -> None:
    """Where only new connections are judged, this one would stay open, but it could be the last."""
    if any(target.affects(Connection(*current)) for target in targets):
        _require_passage(current, current.best_verdict(partial(judge, current.client, current.port)))


def _macs(summary: list[str], ports: Ports | None) -> set[bytes]:
    start = f"[{ports}] MAC=" if ports else "MAC="
    lines = (line.removeprefix(start) for line in summary if line.startswith(start))
    return {values.mac(word) for line in lines for word in values.words(line)}


def _has_same_own_filter(running: RunningFilter, policy: Policy) -> bool:
    """With the same Set= entries too, since those may be what admits the client."""
    from ..bpf import own_filter, own_maps

    loaded = running.loaded
    in_force = own_maps.read_pause(loaded["pause"])[1] if "pause" in loaded else loaded.label.own_filter
    return own_filter.digest(policy) == in_force


def check_reload(current: Session, running: RunningFilter, policy: Policy) -> None:
    """It refuses what `protect` would, unless the rules in force show that this connection gets past it."""
    from ..enforce import judge, live

    if not running.affects(Connection(*current)):
        return
    old_rules, section = judge.Judge(running.loaded, {}), policy.section(current.port)
    old = old_rules.metadata.section(current.port)
    was_trusted = old_rules.listed(current.client, current.port).listing == TRUST
    was_trusted = was_trusted or not set(current.interface_names).isdisjoint(old.facts.trusted_interfaces)

    def is_proven(rule: Rule) -> bool:
        if old.facts.dry_run or rule.key not in old.facts.quoted:
            return False
        if rule.key == "MAC":
            return not was_trusted and _macs(old_rules.metadata.summary, old.ports) <= set(section.macs)
        return rule.key == "Filter" and _has_same_own_filter(running, policy)

    configured = _check_rules(current, section, is_proven)
    check_change(current, running.targets, partial(judge.under, policy, live.View(running.loaded)))
    before = current.best_verdict(partial(old_rules, current.client, current.port))
    if before.passes or before.may_knock:  # A live allow may end, so it does not replace a rule that is removed.
        _require_passage(current, configured)
    if configured.may_knock and not old.facts.knocks:
        _remind_to_knock(current)
