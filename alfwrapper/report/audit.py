"""The state of the whole network namespace, as the plain data of `audit --json`. Fields may be added, never changed."""

from __future__ import annotations

from typing import Any

from ..enforce import metadata, running
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..kernel import cgroups, diag, privileges
from .inventory import DRY_RUN, FILTERED, OPEN, Inventory, is_service_manager, process_name
from .problems import Checker
from .unit_audit import Enforcer, SystemUnits

Record = dict[str, Any]


def _unit_of(pid: int) -> str:
    parts = reversed(cgroups.name_of(pid).split("/"))
    return next((part for part in parts if part.endswith((".service", ".scope"))), "")


def _listener(entry: diag.Entry, inventory: Inventory, units: SystemUnits) -> Record:
    coverage, pids = inventory.coverage(entry), [holder.pid for holder in inventory.holders(entry)]
    program = next((pid for pid in pids if not is_service_manager(pid)), None)
    pid = program or next(iter(pids), None)
    socket_unit = units.socket_units.get(entry.slot, "") if 1 in pids else ""
    return {
        "address": str(entry.endpoint),
        "state": coverage.state,
        "pid": pid,
        "process": process_name(pid) if pid else None,
        "unit": coverage.unit or socket_unit or (_unit_of(pid) if pid else "") or None,
        "filter": coverage.filter or None,
        "note": coverage.note or None,
    }


def _filter(each: RunningFilter, checker: Checker) -> Record:
    record = {"name": each.name, "owner": privileges.user_name(each.loaded.owner), "unit": None, "dry_run": False}
    try:
        known = metadata.read(each.loaded)
    except Error as error:
        return {**record, "problems": [str(error)]}
    return {**record, "unit": known.unit or None, "dry_run": known.dry_run, "problems": checker.problems(each, known)}


def take() -> Record:
    if not privileges.has(privileges.SYS_ADMIN):
        raise Error("only root can see every filter and process; run this with sudo")
    checker, units = Checker(), SystemUnits()
    entries = sorted(checker.inventory.listeners, key=lambda entry: (entry.port, str(entry.endpoint)))
    filters = [_filter(each, checker) for each in running.every()]
    listeners = [_listener(entry, checker.inventory, units) for entry in entries]
    by_unit: dict[str, list[Enforcer]] = {}
    for each in filters:
        by_unit.setdefault(each["unit"], []).append(Enforcer(each["owner"] == privileges.user_name(0), each["dry_run"]))
    for each in listeners:
        # A filter does not know its unit if it was attached without privilege, or from a shell script.
        if each["state"] in (FILTERED, DRY_RUN):
            by_unit.setdefault(each["unit"], [Enforcer(False, each["state"] == DRY_RUN)])
    states = [{**each._asdict(), "problem": each.problem or None} for each in units.states(by_unit)]
    findings = (
        sum(each["state"] in (OPEN, DRY_RUN) for each in listeners)
        + sum(bool(each["problem"]) for each in states)
        + sum(len(each["problems"]) for each in filters)
    )
    return {"version": 1, "findings": findings, "listeners": listeners, "units": states, "filters": filters}
