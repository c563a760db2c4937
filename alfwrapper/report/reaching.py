"""Whether a client reaches whatever listens on a port of this machine, through all the filters on its way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..addresses import prefixes
from ..addresses.ports import describe
from ..addresses.prefixes import Prefix
from ..containers.model import Container, Inspected, Published
from ..control.containers import filtering, runtimes
from ..enforce import metadata, running
from ..enforce.targets.base import Connection, RunningFilter
from ..enforce.targets.container import filters_inside
from ..enforce.targets.xdp import XdpTarget
from ..errors import Error
from ..kernel import cgroups, diag, links, privileges, processes
from . import explaining, remedies
from .explaining import Question
from .inventory import FILTERED, Inventory, hears, is_loopback, is_service_manager, process_name, unit_of

Hop = tuple[RunningFilter, Question]  # A filter, and the packet as that one sees it.


class Answer(NamedTuple):
    passes: bool
    why: str
    listener: str = ""
    commands: tuple[str, ...] = ()


def _describe(entry: diag.Entry, inventory: Inventory) -> str:
    pid = inventory.holder(entry.inode)
    unit = unit_of(pid) if pid and not is_service_manager(pid) else ""
    holder = process_name(pid) if pid else "the kernel"
    return f"{holder}{f' ({unit})' if unit.endswith('.service') else ''} on {entry.endpoint}"


def _has_rules(each: RunningFilter, question: Question) -> bool:
    return metadata.read(each.loaded).section(question.slot).filters_incoming


def _through(hops: list[Hop], listener: str) -> Answer:
    """Each of the filters must pass it. If they do, the last one that has rules for the port is named."""
    verdicts = [(each, question, explaining.by_filter(each, question)) for each, question in hops]
    if not verdicts:
        return Answer(True, "no filter covers this port", listener)
    drops = [found for found in verdicts if not found[2].passes]
    each, _, verdict = drops[0] if drops else max(reversed(verdicts), key=lambda found: _has_rules(*found[:2]))
    commands = (
        text for one, (address, slot, via, _), _ in drops for text in remedies.for_filter(one, address, slot or 0, via)
    )
    return Answer(not drops, verdict.why, f"{listener}, filtered by {each.name}", (*dict.fromkeys(commands),))


def _on_the_way(each: RunningFilter, question: Question, slot: int) -> bool:
    if not isinstance(target := each.target, XdpTarget):
        return False
    if question.via:
        return links.spelled_as_in(question.via, list(links.above(target.link))) in links.above(target.link)
    return target.affects(Connection(question.address, slot))


def _judges(each: RunningFilter, entry: diag.Entry, inventory: Inventory) -> bool:
    return any(other.cookie == entry.cookie for other in inventory.judged(each))


def _hops(question: Question, slot: int, entries: list[diag.Entry], inventory: Inventory) -> list[Hop]:
    """The filters before these sockets, from the outside in."""
    filters = [
        each
        for each in running.every()
        if _on_the_way(each, question, slot) or any(_judges(each, entry, inventory) for entry in entries)
    ]
    filters.sort(key=lambda each: (not isinstance(each.target, XdpTarget), not each.loaded.is_machine))
    return [(each, question._replace(slot=slot)) for each in filters]


def _can_reach(client: Prefix, host: Prefix) -> bool:
    return links.is_local(client.packed) or not is_loopback(host)


def _at_listeners(question: Question, slot: int, inventory: Inventory) -> Iterator[Answer]:
    client = question.address
    entries = [entry for entry in inventory.listeners if entry.slot == slot]
    heard = [entry for entry in entries if hears(entry, client.version)]
    reached = [entry for entry in heard if _can_reach(client, prefixes.from_packed(entry.local))]
    for entry in () if reached else heard or entries:
        cause = "on loopback only" if heard else f"for IPv{10 - client.version} only"
        yield Answer(False, f"the program listens {cause}; change its own settings", _describe(entry, inventory))
    for entry in reached:
        coverage = inventory.coverage(entry)
        if coverage.state == FILTERED and not coverage.filter:
            cause = "has a filter that was attached without privilege, which cannot be read"
            raise Error(f"{_describe(entry, inventory)} {cause}; give its rules, or --unit UNIT")
        yield _through(_hops(question, slot, [entry], inventory), _describe(entry, inventory))


def _is_proxied(client: Prefix, container: Container) -> bool:
    """Else its packets are translated, and pass the host's sockets and the machine's filter by."""
    has_family = any((":" in each.prefix) == (client.version == 6) for each in container.subnets)
    return links.is_local(client.packed) or (bool(container.subnets) and not has_family)


def _listens(found: Inspected, port: Published) -> bool:
    own = cgroups.ids(filtering.cgroup_of(found))
    with processes.network_of(found.pid):
        return any(each.slot == port.inner and each.cgroup in own for each in diag.listeners())


def _publishers(slot: int, containers: list[Inspected]) -> Iterator[tuple[Inspected, Published]]:
    """All containers of a pod have its ports, but only the rules of the one that listens count."""
    sharing: dict[Published, list[Inspected]] = {}
    for found in containers:
        for port in (each for each in found.container.entrances if each.slot == slot):
            sharing.setdefault(port, []).append(found)
    for port, group in sharing.items():
        listening = [each for each in group if len(group) > 1 and _listens(each, port)]
        yield from ((each, port) for each in listening or group)


def _at_containers(
    question: Question, slot: int, containers: list[Inspected], inventory: Inventory
) -> Iterator[Answer]:
    """The filter on a proxy's socket has the rules and the bans of the one inside, so only that one is asked."""
    client = question.address
    for found, port in _publishers(slot, containers):
        host = prefixes.parse_address(port.host)
        if host.version != client.version or not _can_reach(client, host):
            continue
        proxies = [each for each in inventory.listeners if each.slot == slot and _is_proxied(client, found.container)]
        hops = [hop for hop in _hops(question, slot, proxies, inventory) if not hop[0].loaded.label.cookies]
        path = filtering.cgroup_of(found)
        hops += [(each, question._replace(slot=port.inner, via="")) for each in (filters_inside(path) if path else ())]
        yield _through(hops, f"the container {found.container.name} on {port}")


def answers(question: Question, slots: list[int]) -> list[Answer]:
    """One for each listener on the first of these slots that has any."""
    if not privileges.has(privileges.SYS_ADMIN):
        raise Error("only root can see every filter; run this with sudo, or give rules, --unit UNIT or --name NAME")
    question = question._replace(via=question.via or links.towards(question.address.packed) or "")
    inventory, containers = Inventory(), runtimes.running_containers()
    for slot in slots:
        published = [*_at_containers(question, slot, containers, inventory)]
        if found := published or [*_at_listeners(question, slot, inventory)]:
            return list(dict.fromkeys(found))
    return [Answer(False, f"nothing listens on port {' or '.join(map(describe, slots))}")]
