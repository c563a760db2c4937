"""Keeps a command from locking out the SSH connection that it is run from."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache, partial
from typing import Callable

from ..addresses import prefixes, values
from ..bpf.kernel_filter import KernelFilter
from ..enforce import judge, live
from ..enforce.judge import Judge
from ..enforce.targets.base import Connection
from ..errors import Error, say
from ..kernel import links
from ..kernel.processes import lineage
from ..rules import verdict
from ..rules.model import TRUST, Policy, Reads
from ..rules.verdict import Verdict

Rules = Callable[[prefixes.Prefix, int, str], Verdict]  # From the client, the port and the interface.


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


def session() -> Connection | None:
    try:
        client, _, _, port = _variable().split()
        return Connection(prefixes.parse_address(client), int(port))
    except ValueError:
        return None


def refusal(current: Connection, why: str) -> Error:
    fix = f"add Trust={current.client}, or use --force"
    return Error(f"this would lock out your SSH connection from {current.client}: {why}; {fix}")


def _interface_names(current: Connection) -> tuple[str, ...]:
    """A rule may use any of the names of the interface that it arrives on."""
    link = links.by_name(links.towards(current.client.packed) or "")
    return link.names if link else ("an unknown interface",)


def _best_verdict(current: Connection, rules: Rules) -> Verdict:
    verdicts = (rules(current.client, current.port, name) for name in _interface_names(current))
    return max(verdicts, key=lambda result: (result.passes, result.may_knock))


def gets_in(current: Connection, rules: Rules) -> bool:
    result = _best_verdict(current, rules)
    return result.passes or result.may_knock


def require_passage(current: Connection, rules: Rules) -> Verdict:
    """The connection itself may stay open, but it could be the last. A client that may knock is not locked out."""
    result = _best_verdict(current, rules)
    if not result.passes and not result.may_knock:
        raise refusal(current, f"it is dropped by {result.why}")
    return result


def _has_passed(key: str, current: Connection, policy: Policy, loaded: KernelFilter, old_rules: Judge) -> bool:
    """Whether the rules in force show that this connection gets past a rule that needs the packet."""
    old = old_rules.metadata.section(current.port)
    if old.facts.dry_run or key not in old.facts.quoted:
        return False
    if key == "Filter":  # With the same Set= entries too, since those may be what admits the client.
        from ..bpf import own_filter, own_maps

        return own_filter.digest(policy) == own_maps.read_pause(loaded["pause"])[1]
    was_trusted = old_rules.listed(current.client, current.port).listing == TRUST
    was_trusted |= not set(_interface_names(current)).isdisjoint(old.facts.trusted_interfaces)
    start = f"[{old.ports}] MAC=" if old.ports else "MAC="
    lines = (line.removeprefix(start) for line in old_rules.metadata.summary if line.startswith(start))
    macs = {values.mac(word) for line in lines for word in values.words(line)}
    return key == "MAC" and not was_trusted and macs <= set(policy.section(current.port).macs)


@cache
def _remind_to_knock(client: prefixes.Prefix) -> None:
    say(f"your next login from {client} must knock; try it before you close this one")


def check_rules(current: Connection, policy: Policy, loaded: KernelFilter | None = None) -> None:
    """For rules that this connection is about to meet, in a new filter or in the one that is `loaded`."""
    section, old_rules = policy.section(current.port), loaded and Judge(loaded, {})
    is_trusted = verdict.configured(section, current.client).listing == TRUST
    is_trusted |= not set(_interface_names(current)).isdisjoint(section.trusted_interfaces)
    for key, rule in () if section.dry_run else section.rules.items():
        is_in_doubt = rule.is_condition and rule.reads == Reads.PACKET and (key == "Filter" or not is_trusted)
        if is_in_doubt and not (loaded and old_rules and _has_passed(key, current, policy, loaded, old_rules)):
            fix = f"add Trust={current.client}" if key != "Filter" else "try --dry-run"
            raise Error(f"{section.quoted[key]}: this may lock out your SSH connection; {fix}, or add --force")

    if loaded:
        require_passage(current, partial(judge.under, policy, live.View(loaded)))
    # A live allow may end, so it does not replace a rule that is removed.
    if not old_rules or gets_in(current, old_rules):
        must_knock = require_passage(current, partial(judge.under, policy, {})).may_knock
        if must_knock and not (old_rules and old_rules.metadata.section(current.port).facts.knocks):
            _remind_to_knock(current.client)
