"""The SSH connection that a command is run from, which it must not cut."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable, NamedTuple

from ..errors import Error, say
from ..kernel import links
from ..parsing import prefixes
from ..process.processes import lineage
from ..rules import verdict
from ..rules.model import Policy
from ..rules.verdict import Verdict
from ..targets.running import RunningFilter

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
    for key in ("MAC", "Filter"):
        if key in policy.quoted:
            raise Error(f"{policy.quoted[key]}: this may lock out your SSH connection; try --dry-run, or add --force")
    listed = verdict.configured(policy, current.client)
    via = links.towards(current.client.packed) or "an unknown interface"
    result = verdict.decide(verdict.RuleFacts.of(policy), listed, via, "a knock" * policy.knocks)
    if not result.passes:
        raise current.refusal(f"it is dropped by {result.why}")
    if policy.knocks and not listed.listing:
        say(f"your next login from {current.client} must knock; try it before you close this one")


def check_link(current: Session, link: links.Link, judge: Judge) -> None:
    """XDP knows no connections, so it would cut this one at once."""
    if links.towards(current.client.packed) in (None, *links.above(link)):
        result = judge(current.client, current.port, "")
        if not result.passes:
            raise current.refusal(f"it is dropped by {result.why}")


def check_change(current: Session, target: RunningFilter, judge: Judge) -> None:
    """On a socket this connection would stay, but it could be the last."""
    if target.link:
        check_link(current, target.link, judge)
    elif any(entry.port == current.port for entry in target.sockets):
        result = judge(current.client, current.port, links.towards(current.client.packed) or "")
        if not result.passes and not result.may_knock:
            raise current.refusal(f"it is dropped by {result.why}")
