"""What the machine's rules close, or would in a dry run, and the commands that keep it open."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..addresses import prefixes
from ..addresses.ports import UDP, Ports, describe
from ..addresses.prefixes import Prefix
from ..bpf import finding, layouts
from ..bpf.kernel_filter import KernelFilter
from ..bpf.opened import Opened
from ..containers.model import SHARED, Container
from ..control.containers import runtimes
from ..enforce import metadata, openings
from ..enforce.judge import Judge
from ..enforce.keeper.machine import local_bridges
from ..enforce.metadata import Metadata
from ..errors import Error
from ..kernel import diag, links, neighbours
from ..rules import verdict
from ..rules.model import Policy, Setting
from ..rules.verdict import RuleFacts
from .inventory import CLOSED, Inventory, process_name

_DHCP_CLIENTS = (UDP + 68, UDP + 546)
_FOR_GUESTS = (53, UDP + 53, UDP + 67, UDP + 547)  # Guests on a local bridge keep DNS and DHCP.
# The ports in these belong to containers.
_RUNTIMES = ("docker", "containerd", "podman")


class _Commands:
    def __init__(self) -> None:
        self._protected: dict[str, Metadata] = {}
        for loaded in finding.every(0):
            with suppress(Error):
                known = metadata.read(loaded)
                self._protected[known.origin.unit] = known

    @staticmethod
    def takes_rules(unit: str) -> bool:
        is_own_program = openings.can_open(unit) and openings.stem(unit) not in _RUNTIMES and "@." not in unit
        return unit.endswith((".service", ".socket")) and is_own_program

    @cached_property
    def _published(self) -> dict[int, tuple[Container, int]]:
        """By the host's slot: the container, and its own slot. A pod's members all list its ports."""
        found = (each.container for each in runtimes.running_containers())
        by_rank = sorted(found, key=lambda each: each.network == SHARED)
        return {port.slot: (each, port.inner) for each in by_rank for port in each.ports or ()}

    def is_for_a_container(self, slot: int, pid: int) -> bool:
        """Podman's conmon holds a published port, and stays in the service that started it, unlike the container."""
        return process_name(pid) == "conmon" and slot in self._published and not self._published[slot][0].obstacle

    def allowing(self, unit: str, slot: int, clients: Sequence[str]) -> str:
        """A service's rules, unlike the machine's, drop this machine's own programs unless they are listed."""
        if not self.takes_rules(unit):
            container, inner = self._published.get(slot, (None, slot))
            target = ["--container", container.name] if container else ["--machine"]
            words = [*target, "--add", "--port", describe(inner), "--allow", " ".join(clients)]
            return shlex.join(["alfwrapper", "protect", *words])
        words = ["--allow", " ".join(clients if "any" in clients else [*clients, "localhost"])]
        if known := self._protected.get(unit):
            section = known.section(slot)
            port = ["--port", str(section.ports or describe(slot))]
            is_dry_run = section.filters_incoming and section.facts.dry_run
            words = (
                ["--remove", *(port if section.ports else []), "--dry-run"] if is_dry_run else ["--add", *port, *words]
            )
        return shlex.join(["alfwrapper", "protect", unit, *words])


def _holder(entry: diag.Entry, unit: str, inventory: Inventory) -> str:
    if not (pid := inventory.holder(entry.inode)):
        return "a tunnel in the kernel" if inventory.is_tunnel(entry) else "the kernel"
    return f"{process_name(pid)} ({unit})" if unit else process_name(pid)


def listing(policy: Policy, opened: Opened) -> list[str]:
    """For people: the listeners that others can reach now, and that these rules of the machine let nobody reach."""
    inventory, commands, bridges = Inventory(), _Commands(), local_bridges(links.every())
    on_bridges = {host for ifindex, _, host in neighbours.global_addresses() if ifindex in bridges}
    found: dict[str, dict[str, dict[str, None]]] = {}
    for entry in sorted(inventory.listeners, key=lambda entry: (entry.port, str(entry.endpoint))):
        if not entry.is_exposed or entry.slot in _DHCP_CLIENTS or opened.by(entry) or inventory.is_ephemeral(entry):
            continue
        if entry.slot in _FOR_GUESTS and entry.endpoint.host in on_bridges:
            continue
        coverage = inventory.coverage(entry)
        if coverage.state == CLOSED or coverage.hears_knocks or RuleFacts.of(policy.section(entry.slot)).admits_some:
            continue
        pid = inventory.holder(entry.inode)
        unit = opened.unit_of(entry) if pid and not commands.is_for_a_container(entry.slot, pid) else ""
        holders = found.setdefault(commands.allowing(unit, entry.slot, ["any"]), {})
        holders.setdefault(_holder(entry, unit, inventory), {})[str(entry.endpoint)] = None
    if not found:
        return []
    lines = [
        f"These listeners {'would be closed, but for the dry run' if policy.dry_run else 'will be closed'}.",
        "The command below each keeps it open. Unless it is for everyone, put its clients in place of `any`.",
    ]
    for command, holders in found.items():
        lines += [*(f"  {holder}: {' '.join(endpoints)}" for holder, endpoints in holders.items()), f"      {command}"]
    return lines


def _left_to_others(given: Sequence[Setting], opened: Opened) -> Iterator[str]:
    """Given rules that read as if they held for protected services too."""
    slots = {each.slot for each in diag.listeners() if each.is_unconnected and each.is_exposed and opened.by(each)}
    named = [Ports.parse(text) for text in {each.ports for each in given} - {""}]
    if taken := [describe(slot) for slot in sorted(slots) if any(ports.covers(slot) for ports in named)]:
        yield f"what listens on {' '.join(taken)} has rules of its own, which decide there; `explain` names them"
    keys = {each.key for each in given if not each.ports and each.value != "any"}
    if slots and keys & {"Deny", "DenyFile"}:
        yield "the machine's deny rules do not hold for protected services; `alfwrapper deny machine ADDRESS` does"
    if slots and keys & {"Trust", "TrustInterface"}:
        yield "the machine's trust lets nobody into a protected service; give that service the rule too"


def _open_to_strangers(opened: Opened) -> Iterator[str]:
    """Filters that open their ports to nearly everyone, although no rule of theirs says so."""
    for loaded in openings.openers(opened):
        rules = Judge(loaded, {})
        for section, stance in zip(rules.metadata.sections, rules.outline().sections):
            is_unsaid = stance.is_enforced and not (section.facts.closed or stance.conditions)
            if is_unsaid and stance.open_to and not any(key in section.facts.quoted for key in ("Allow", "AllowFile")):
                yield f"{loaded.label.name} stays open to everyone whom its rules do not deny; to close it, add Allow="
                break


def surprises(given: Sequence[Setting], opened: Opened) -> list[str]:
    """Warnings for settings that are about to become the machine's."""
    return [*_left_to_others(given, opened), *_open_to_strangers(opened)]


def _tallies(loaded: KernelFilter) -> Iterator[tuple[int, int, Any]]:
    for key, value in loaded["tallies"].items().items():
        fields = layouts.TallyKey.from_buffer_copy(key)
        yield fields.cgroup, fields.slot, layouts.Tally.from_buffer_copy(value)


def _clients(sources: set[Prefix], has_more: bool) -> list[str]:
    """The filter notes only the first few sources."""
    if not has_more:
        return list(map(str, sorted(sources)))
    private = prefixes.named("private")
    return ["private" if all(any(block.covers(each) for block in private) for each in sources) else "any"]


def would_drop(loaded: KernelFilter, known: Metadata) -> list[dict[str, Any]]:
    """The rows of `status --json`, by port and unit. What has been allowed since is left out."""
    if not known.dry_run:
        return []
    opened, rules, commands = Opened.read(loaded.maps), Judge(loaded), _Commands()
    listeners = [each for each in diag.listeners() if each.is_unconnected and each.is_exposed]
    rows: dict[tuple[int, str], dict[str, Any]] = {}
    for cgroup, slot, tally in _tallies(loaded):
        present = [each for each in listeners if each.slot == slot]
        enforced = known.section(slot).facts._replace(dry_run=False)
        sources = {layouts.address_of(each) for each in tally.source if each.version}
        sources = {each for each in sources if not verdict.decide(enforced, rules.listed(each, slot)).passes}
        if not sources or not known.section(slot).facts.dry_run or (present and all(map(opened.by, present))):
            continue
        # A unit gets a new cgroup at each start.
        unit = opened.unit_at(cgroup) or (opened.unit_of(present[0]) if present and cgroup else "")
        row = rows.setdefault((slot, unit), {"packets": 0, "sources": set(), "more_sources": False})
        row["packets"] += tally.packets
        row["sources"] |= sources
        row["more_sources"] |= bool(tally.has_more)

    def command(slot: int, unit: str) -> str:
        """A service's rules are for all its ports."""
        same = [rows[key] for key in rows if key == (slot, unit) or (key[1] == unit and commands.takes_rules(unit))]
        sources = {source for each in same for source in each["sources"]}
        return commands.allowing(unit, slot, _clients(sources, any(each["more_sources"] for each in same)))

    return [
        {
            "port": slot % UDP,
            "protocol": "udp" if slot >= UDP else "tcp",
            "unit": unit or None,
            **row,
            "sources": list(map(str, sorted(row["sources"]))),
            "command": command(slot, unit),
        }
        for (slot, unit), row in sorted(rows.items(), key=lambda item: (-item[1]["packets"], item[0]))
    ]
