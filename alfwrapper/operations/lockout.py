"""The SSH connection that a command is run from, which it must not cut."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Callable, NamedTuple

from ..errors import Error, say
from ..kernel import links
from ..parsing import prefixes
from ..process.processes import lineage
from ..rules import verdict
from ..rules.model import Policy, Reads
from ..rules.verdict import Verdict
from ..targets.base import Connection, Target

Judge = Callable[[prefixes.Prefix, int, str], Verdict]  # From the client, the port and the interface.


class Session(NamedTuple):
    client: prefixes.Prefix
    port: int

    def refusal(self, why: str) -> Error:
        return Error(f"this would lock out your SSH connection from {self.client}: {why}; allow it, or add --force")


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


def check_socket(policy: Policy, ports: set[int]) -> None:
    """A client that may knock is not locked out."""
    current = session()
    if current is None or current.port not in ports or policy.dry_run:
        return
    policy.refuse(
        lambda rule: rule.is_condition and rule.reads == Reads.PACKET,
        "this may lock out your SSH connection; try --dry-run, or add --force",
    )
    listed = verdict.configured(policy, current.client)
    via = links.towards(current.client.packed) or "an unknown interface"
    result = verdict.decide(verdict.RuleFacts.of(policy), listed, via, "a knock" if policy.knocks else "")
    if not result.passes:
        raise current.refusal(f"it is dropped by {result.why}")
    if policy.knocks and not listed.listing:
        say(f"your next login from {current.client} must knock; try it before you close this one")


def check_change(current: Session, targets: Sequence[Target], judge: Judge) -> None:
    """Where only new connections are judged this one would stay, but it could be the last."""
    if any(target.affects(Connection(*current)) for target in targets):
        result = judge(current.client, current.port, links.towards(current.client.packed) or "")
        if not result.passes and not result.may_knock:
            raise current.refusal(f"it is dropped by {result.why}")
