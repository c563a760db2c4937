"""The state of the whole network namespace, as the plain data of `audit --json`. Fields may be added, never changed."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from ..addresses import prefixes
from ..containers.model import PREFIX
from ..control.updating import problems_of_waiting_sets
from ..enforce import metadata, running
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..kernel import diag, links, neighbours, other_protocols, privileges, processes
from . import machine_audit, status, translations, unit_audit
from .containers import Containers
from .inventory import (
    CLOSED,
    DRY_RUN,
    EPHEMERAL,
    FILTERED,
    LOOPBACK,
    OPEN,
    PUBLIC,
    Coverage,
    Inventory,
    Row,
    is_loopback,
    process_name,
    unit_of,
)
from .problems import Checker
from .translations import Translation

Record = dict[str, Any]
_QUERY_SECONDS = 1  # A resolver binds a random port for each query, and closes it with the answer.


def _host_and_port(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _held(address: str, coverage: Coverage, pid: int, socket_unit: str = "") -> Row:
    if not pid:
        return Row(address, coverage)
    return Row(address, coverage, pid, process_name(pid), socket_unit or unit_of(pid))


def _sockets(inventory: Inventory, socket_units: dict[int, str]) -> Iterator[Row]:
    entries = sorted(inventory.listeners, key=lambda entry: (entry.port, str(entry.endpoint)))
    coverages = list(map(inventory.coverage, entries))
    if any(
        each == Coverage(OPEN) and not entry.endpoint.tcp and entry.port > 1023
        for entry, each in zip(entries, coverages)
    ):
        time.sleep(_QUERY_SECONDS)
    lasting = {entry.cookie for entry in diag.listeners()}
    for entry, coverage in zip(entries, coverages):
        socket_unit = socket_units.get(entry.slot, "") if 1 in inventory.pids(entry.inode) else ""
        if entry.cookie in lasting:
            yield _held(str(entry.endpoint), coverage, inventory.holder(entry.inode), socket_unit)
    unjudged = Coverage(OPEN, note="only TCP and UDP are checked for a filter")
    for other in other_protocols.listeners():
        host = prefixes.parse_address(other.host)
        address = f"{other.protocol}:{_host_and_port(str(host), other.port)}"
        yield _held(address, Coverage(LOOPBACK) if is_loopback(host) else unjudged, inventory.holder(other.inode))


def _filter_behind(translation: Translation, target: prefixes.Prefix, namespaces: list[str]) -> Coverage:
    """It counts only if each listener that may get the packets has one. Two namespaces can have the same address."""
    found = []
    for path in namespaces:
        with suppress(OSError), processes.network_at(path):
            if links.is_local(target.packed):
                inventory = Inventory()
                found += [
                    inventory.coverage(entry)
                    for entry in inventory.listeners
                    if translation.protocol in ("*", "tcp" if entry.endpoint.tcp else "udp")
                    and (not translation.to_port.isdigit() or entry.port == int(translation.to_port))
                    and (not any(entry.local) or prefixes.from_packed(entry.local) == target)
                ] or [Coverage(OPEN)]
    return max(found or [Coverage(OPEN)], key=lambda one: (one.state not in (FILTERED, CLOSED), one.is_wide))


def _translated(unchecked: list[str]) -> Iterator[Row]:
    namespaces = neighbours.others()
    try:
        for each in translations.every():
            coverage, note = Coverage(OPEN), f"translated by `{each.rule}`"
            if each.to_host:
                target = prefixes.parse_address(each.to_host)
                if links.is_local(target.packed) and not is_loopback(target):
                    continue  # What listens there has a row of its own.
                note = f"translated to {_host_and_port(each.to_host, each.to_port)}"
                if not is_loopback(target):
                    coverage = _filter_behind(each, target, namespaces)
            if each.host != "*" and is_loopback(prefixes.parse_address(each.host)):
                coverage = Coverage(LOOPBACK)
            state = OPEN if coverage.state == EPHEMERAL else coverage.state
            address = f"{each.protocol}:{_host_and_port(each.host, each.port)}"
            yield Row(address, coverage._replace(state=state, note=note), to_host=each.to_host, to_port=each.to_port)
    except Error as error:
        unchecked.append(f"translated ports: {error}")


def _listener(row: Row, public: Collection[str]) -> Record:
    coverage = row.coverage
    if coverage.state == OPEN and row.address in public:
        coverage = coverage._replace(state=PUBLIC)
    return {
        "address": row.address,
        "state": coverage.state,
        "pid": row.pid or None,
        "process": row.process if row.pid else None,
        "unit": PREFIX + row.container if row.container else coverage.unit or row.unit or None,
        "filter": coverage.filter or None,
        "note": coverage.note or None,
        "container": row.container or None,
        "admits_strangers": coverage.admits_strangers,
    }


def _filter(each: RunningFilter, checker: Checker) -> Record:
    record = {"name": each.name, "owner": privileges.user_name(each.loaded.owner), "unit": None, "dry_run": False}
    try:
        known = metadata.read(each.loaded)
    except Error as error:
        return {**record, "problems": [str(error)]}
    return {**record, "unit": known.unit or None, "dry_run": known.dry_run, "problems": checker.problems(each, known)}


def take(public: Collection[str] = ()) -> Record:
    """`public` are the addresses that are meant to be open."""
    if not privileges.has(privileges.SYS_ADMIN):
        raise Error("only root can see every filter and process; run this with sudo")
    checker, loaded, unchecked = Checker(), unit_audit.system_units(), list[str]()
    inventory = checker.inventory
    filters = [_filter(each, checker) for each in running.every()]
    rows = [*_sockets(inventory, unit_audit.socket_units(loaded)), *_translated(unchecked)]
    containers = Containers(unchecked)
    listeners = [_listener(row, public) for row in containers.amended(rows)]
    if inventory.chosen_ports is None and any(each["state"] == EPHEMERAL for each in listeners):
        unchecked.append("UDP servers on high ports: telling them from clients needs libbpf1, and a kernel with BTF")
    if other_protocols.has_dccp_sockets():
        unchecked.append("DCCP sockets: see `ss --dccp --listening --processes`")
    states = [*unit_audit.of_system(loaded, inventory), *unit_audit.of_users(inventory, unchecked)]
    states += machine_audit.states(loaded)
    units = [{**each._asdict(), "problem": each.problem or None} for each in states]
    trials, sets = status.trials(unchecked.append), problems_of_waiting_sets()
    findings = (
        sum(each["state"] in (OPEN, DRY_RUN) for each in listeners)
        + sum(bool(each["problem"]) for each in units)
        + sum(len(each["problems"]) for each in filters)
        + len(trials)
        + len(sets)
        + len(containers.problems)
        + len(unchecked)
    )
    found = {"listeners": listeners, "units": units, "filters": filters, "trials": trials, "unchecked": unchecked}
    return {"version": 1, "findings": findings, **found, "sets": sets, "containers": containers.problems}
