"""A running filter as the plain data of `status --json`. Fields may be added, never changed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from time import monotonic
from typing import Any, Callable

from ..addresses.ports import SLOTS, UDP, Ports
from ..addresses.prefixes import Prefix
from ..bpf import layouts
from ..bpf.image import TableReader
from ..bpf.kernel_filter import KernelFilter, now
from ..control.protect import drop_ins
from ..control.protect import trials as protect_trials
from ..enforce import live, metadata
from ..enforce.keeper import record
from ..enforce.metadata import Metadata
from ..enforce.stored import ledger
from ..enforce.stored.claims import PERMANENT, Claim
from ..enforce.targets.base import RunningFilter
from ..enforce.targets.container import source_of
from ..errors import Error
from ..kernel import privileges
from ..rules import verdict
from ..rules.model import ALLOW, DENY
from ..systemd import kept_files
from . import closing
from .problems import Checker

Report = dict[str, Any]
_ADDRESSES_PER_LINE = 6


def counts(loaded: KernelFilter) -> dict[str, int]:
    return {
        reason: sum(memoryview(loaded["counters"].get(number.to_bytes(4, "little")) or b"").cast("Q"))
        for number, reason in enumerate(layouts.REASONS)
    }


def _left(until: int, time: int) -> float | None:
    return None if until > PERMANENT else round((until - time) / 1e9, 1)


def _describe(claims: Iterable[Claim], listing: int, time: int) -> Report:
    standing = [claim for claim in claims if claim.listing == listing and time < claim.until]
    return {"tags": sorted({each.tag for each in standing if each.tag}), "keep": any(each.is_kept for each in standing)}


def _live(loaded: KernelFilter, time: int) -> list[Report]:
    entries = live.read(loaded)
    claims = ledger.read(loaded) if entries else {}
    rows: list[Report] = []
    for side, (action, listing) in enumerate((("allow", ALLOW), ("deny", DENY))):
        standing = {
            target: {"seconds_left": _left(entry[side], time), **_describe(claims.get(target, ()), listing, time)}
            for target, entry in entries.items()
            if time < entry[side]
        }
        for prefix in sorted(target for target in standing if isinstance(target, Prefix)):
            rows.append({"action": action, "prefix": str(prefix), **standing[prefix]})
        slots = sorted(target for target in standing if isinstance(target, int))
        for fields, alike in groupby(slots, key=standing.__getitem__):
            for span in Ports.of(range(slot, slot + 1) for slot in alike).spans:
                rows.append({"action": action, "ports": str(Ports((span,))), **fields})
    return rows


def _refused(loaded: KernelFilter) -> Iterator[tuple[tuple[Prefix, int], int]]:
    """Each address and slot, and how often it was refused. The most recent 4,096 are kept."""
    for key, count in loaded["refusals"].items().items() if "refusals" in loaded else ():
        fields = layouts.Destination.from_buffer_copy(key)
        yield (layouts.address_of(fields.address), fields.slot % SLOTS), int.from_bytes(count, "little")


def _allow_lines(slots_by_address: dict[Prefix, set[int]]) -> list[str]:
    """Addresses share a line only if they need the same ports, so the lines allow nothing more."""
    groups: dict[Ports, list[Prefix]] = {}
    for address, slots in sorted(slots_by_address.items()):
        groups.setdefault(Ports.of(range(slot, slot + 1) for slot in slots), []).append(address)
    return [
        f"ConnectAllow={' '.join(map(str, addresses[start : start + _ADDRESSES_PER_LINE]))} port {ports}"
        for ports, addresses in sorted(groups.items())
        for start in range(0, len(addresses), _ADDRESSES_PER_LINE)
    ]


def _blocked_everywhere(rules: list[str]) -> Ports:
    """The ports of the rules like `ConnectDeny=any port 25`. The table may name a plain `any` in their place."""
    slots: list[range] = []
    for rule in rules:
        if found := re.search(r"(?i)(?:ConnectDeny=|--connect-deny ).*(?:\bany\b|/0\b).* port (.*)", rule):
            try:
                slots += (range(*span) for span in Ports.parse(found[1]).spans)
            except ValueError:  # The text of a long rule is cut short.
                slots.append(range(SLOTS))
    return Ports.of(slots)


def _destinations(loaded: KernelFilter, known: Metadata) -> dict[str, Any]:
    """The fields of `status --json`. What the rules have come to allow since is left out."""
    table, is_closed = TableReader(loaded["table"]), "ConnectAllow" in known.plain.quoted
    rows, blocked = [], _blocked_everywhere(known.outgoing_rules)
    wanted: dict[Prefix, set[int]] = {}
    for (given, slot), count in sorted(_refused(loaded)):
        address = verdict.reached(given)
        listing, number = divmod(table.outgoing_tag(address, slot), 64)
        # Nothing is sent to port 0. The C library connects to it only to choose a source address.
        if slot % UDP == 0 or listing == ALLOW or not (listing == DENY or is_closed):
            continue
        rule = None
        if listing == DENY:
            rule = known.outgoing_rules[number] if number < len(known.outgoing_rules) else "a configured rule"
        protocol = "udp" if slot >= UDP else "tcp"
        rows.append({"address": str(address), "port": slot % UDP, "protocol": protocol, "count": count, "rule": rule})
        # Pasting must not undo a block list. To deny `any` only says that the rest is closed.
        if rule is None or (rule.endswith(("ConnectDeny=any", "--connect-deny any")) and not blocked.covers(slot)):
            wanted.setdefault(address, set()).add(slot)
    return {"refused_destinations": rows, "suggested_rules": _allow_lines(wanted)}


def trials(complain: Callable[[str], None]) -> list[Report]:
    """Those of `protect --try` that wait to be confirmed. Only root can read them."""
    try:
        pending = protect_trials.every() if os.geteuid() == 0 else []
    except Error as error:
        complain(f"trials: {error}")
        return []
    return [
        {
            "unit": trial.unit,
            "units": [kept_files.target_of(path) or drop_ins.unit_of(path) for path in trial.paths],
            "seconds_left": round(max(0, trial.deadline - monotonic()), 1),
        }
        for trial in sorted(pending, key=lambda trial: trial.unit)
    ]


def _published(loaded: KernelFilter) -> list[Report]:
    source = source_of(loaded)
    ports = source.container.ports if source and not source.is_outer else None
    return [{"address": each.address, "port": each.inner % UDP} for each in ports or ()]


def of(running: RunningFilter, checker: Checker) -> Report:
    loaded, time = running.loaded, now()
    # A cgroup's filter also judges the sockets that its processes use as clients, which come and go.
    inventory, own_sockets = checker.inventory, set(loaded.label.cookies)
    judged = [
        each for each in inventory.decided(running) if each.cookie in own_sockets or not inventory.is_ephemeral(each)
    ]
    report: Report = {
        "name": running.name,
        "owner": privileges.user_name(loaded.owner),
        "type": running.target.type,
        "unit": None,
        "addresses": [str(entry.endpoint) for entry in judged],
        "cgroup": running.cgroup or None,
        "unfiltered": [],
        "tunnels": [
            str(each.endpoint)
            for each in running.listeners
            if each.cookie not in own_sockets and inventory.is_tunnel(each) and each not in judged
        ],
        "published": _published(loaded),
        "sections": [],
        "interface": None,
        "mode": None,
        "dry_run": False,
        "rules": [],
        "live": [],
        "grants": [],
        "passed": 0,
        "unparsed": 0,
        "granted": 0,
        "dropped": {},
        "outgoing": None,
        "refused_destinations": [],
        "suggested_rules": [],
        "would_drop": [],
        "last_clock_skew_seconds": None,
        "keeper_pid": None,
        "problems": [],
        **running.target.describe(),
    }
    try:
        known = metadata.read(loaded)
    except Error as error:
        return {**report, "problems": [str(error)]}
    counted = counts(loaded)
    outgoing = {reason: counted.pop(reason) for reason in layouts.OUTGOING}
    report.update({total: counted.pop(total) for total in ("passed", "unparsed", "granted")})
    if counted["clock_skew"]:
        report["last_clock_skew_seconds"] = (
            loaded.first("clock", layouts.Clock).last_skew_ms / 1000 if "clock" in loaded else 0
        )
    grants = live.grants(loaded, known)
    return {
        **report,
        "unit": known.unit or None,
        "unfiltered": [str(entry.endpoint) for entry in judged if not known.section(entry.slot).filters_incoming],
        "sections": [{"ports": str(each.ports), "dry_run": each.facts.dry_run} for each in known.sections[1:]],
        "dry_run": known.dry_run,
        "rules": known.summary,
        "live": _live(loaded, time),
        "grants": [{"prefix": str(g.prefix), "by": g.by, "seconds_left": _left(g.until, time)} for g in grants],
        "dropped": counted,
        "outgoing": outgoing if known.outgoing_rules else None,
        **(_destinations(loaded, known) if known.outgoing_rules else {}),
        "would_drop": closing.would_drop(loaded, known) if loaded.is_machine and running.is_own else [],
        "keeper_pid": record.pid(loaded),
        "problems": checker.problems(running, known),
    }
