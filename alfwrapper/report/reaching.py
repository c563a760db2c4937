"""Whether a client reaches whatever listens on a port of this machine, through all the filters on its way."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from typing import NamedTuple

from ..addresses import prefixes
from ..addresses.ports import describe
from ..addresses.prefixes import Prefix
from ..enforce import running
from ..enforce.targets.base import Connection, RunningFilter
from ..enforce.targets.xdp import XdpTarget
from ..errors import Error
from ..kernel import diag, links, netlink, privileges
from . import explaining, remedies, unit_audit
from .explaining import Question
from .inventory import FILTERED, Inventory, is_loopback, is_service_manager, process_name

_V6_ONLY = 11  # INET_DIAG_SKV6ONLY


class Answer(NamedTuple):
    passes: bool
    why: str
    listener: str = ""
    commands: tuple[str, ...] = ()


def _hears(entry: diag.Entry, client: Prefix) -> bool:
    """By its address family."""
    if entry.family == socket.AF_INET6 and not any(entry.local):
        return client.version == 6 or netlink.attributes(entry.attributes).get(_V6_ONLY, b"")[:1] != b"\1"
    return prefixes.from_packed(entry.local).version == client.version


def _describe(entry: diag.Entry, inventory: Inventory) -> str:
    pid = min(inventory.pids(entry.inode), key=is_service_manager, default=0)
    unit = unit_audit.unit_of(pid) if pid and not is_service_manager(pid) else ""
    holder = process_name(pid) if pid else "the kernel"
    return f"{holder}{f' ({unit})' if unit.endswith('.service') else ''} on {entry.endpoint}"


def _through(filters: list[RunningFilter], question: Question, slot: int, listener: str) -> Answer:
    """Each of the filters must pass it."""
    verdicts = [(each, explaining.by_filter(each, question._replace(slot=slot))) for each in filters]
    drops = [(each, verdict) for each, verdict in verdicts if not verdict.passes]
    if not verdicts:
        return Answer(True, "no filter covers this port", listener)
    each, verdict = drops[0] if drops else verdicts[-1]
    commands = (text for one, _ in drops for text in remedies.for_filter(one, question.address, slot, question.via))
    return Answer(not drops, verdict.why, f"{listener}, filtered by {each.name}", (*dict.fromkeys(commands),))


def _on_the_way(each: RunningFilter, question: Question, slot: int) -> bool:
    if not isinstance(target := each.target, XdpTarget):
        return False
    if question.via:
        return links.spelled_as_in(question.via, list(links.above(target.link))) in links.above(target.link)
    return target.affects(Connection(question.address, slot))


def _judges(each: RunningFilter, entry: diag.Entry, inventory: Inventory) -> bool:
    return any(other.cookie == entry.cookie for other in inventory.judged(each))


def _at_listeners(question: Question, slot: int, inventory: Inventory) -> Iterator[Answer]:
    client = question.address
    entries = [entry for entry in inventory.listeners if entry.slot == slot]
    heard = [entry for entry in entries if _hears(entry, client)]
    reached = [
        entry for entry in heard if links.is_local(client.packed) or not is_loopback(prefixes.from_packed(entry.local))
    ]
    for entry in () if reached else heard or entries:
        cause = "on loopback only" if heard else f"for IPv{10 - client.version} only"
        yield Answer(False, f"the program listens {cause}; change its own settings", _describe(entry, inventory))
    for entry in reached:
        filters = [
            each for each in running.every() if _on_the_way(each, question, slot) or _judges(each, entry, inventory)
        ]
        filters.sort(key=lambda each: not isinstance(each.target, XdpTarget))
        coverage = inventory.coverage(entry)
        if coverage.state == FILTERED and not coverage.filter:
            cause = "has a filter that was attached without privilege, which cannot be read"
            raise Error(f"{_describe(entry, inventory)} {cause}; give its rules, or --unit UNIT")
        yield _through(filters, question, slot, _describe(entry, inventory))


def answers(question: Question, slots: list[int]) -> list[Answer]:
    """One for each listener on the first of these slots that has any."""
    if not privileges.has(privileges.SYS_ADMIN):
        raise Error("only root can see every filter; run this with sudo, or give rules, --unit UNIT or --name NAME")
    question = question._replace(via=question.via or links.towards(question.address.packed) or "")
    inventory = Inventory()
    for slot in slots:
        if found := list(dict.fromkeys(_at_listeners(question, slot, inventory))):
            return found
    return [Answer(False, f"nothing listens on port {' or '.join(map(describe, slots))}")]
