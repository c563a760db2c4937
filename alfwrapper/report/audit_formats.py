"""An audit as text for people, and as Prometheus metrics."""

from __future__ import annotations

from collections import Counter

from ..errors import printable
from .audit import Record
from .inventory import DRY_RUN, EPHEMERAL, FILTERED, OPEN, PUBLIC, STATES
from .status_formats import columns, metric, trial
from .unit_audit import IN_FORCE, NOT_IN_FORCE


def _count(number: int, one: str, several: str) -> list[str]:
    return [f"{number} {one if number == 1 else several}"] if number else []


def _is_wide(listener: Record) -> bool:
    return bool(listener["state"] == FILTERED and listener["admits_strangers"])


def _row(listener: Record) -> tuple[str, ...]:
    process = f"{listener['process']} ({listener['pid']})" if listener["pid"] else "-"
    note = listener["note"] and f"({listener['note']})"
    strangers = "(strangers get in)" if _is_wide(listener) else ""
    covered_by = " ".join(filter(None, (listener["filter"], note, strangers))) or "-"
    return listener["address"], listener["state"], process, listener["unit"] or "-", covered_by


def text(audit: Record) -> str:
    rows = {_row(each): each for each in audit["listeners"]}  # Those that look the same are shown and counted once.
    lines = columns([("ADDRESS", "STATE", "PROCESS", "UNIT", "FILTER"), *rows]) if rows else ["nothing listens"]
    troubled = [each for each in audit["units"] if each["problem"]]
    units = [
        f"{each['unit']}: rules not in force: {each['problem']}" for each in troubled if each["state"] == NOT_IN_FORCE
    ]
    unsafe = [f"{each['unit']}: {each['problem']}" for each in troubled if each["state"] != NOT_IN_FORCE]
    problems = [f"{each['name']}: {problem}" for each in audit["filters"] for problem in each["problems"]]
    lines += [
        printable(f"PROBLEM  {line}") for line in (*units, *unsafe, *problems, *audit["sets"], *audit["containers"])
    ]
    lines += [printable(f"TRIAL    {trial(each)}") for each in audit["trials"]]
    lines += [printable(f"NOT CHECKED  {line}") for line in audit["unchecked"]]
    states = Counter(each["state"] for each in rows.values())
    found = [
        *_count(states[OPEN], "open listener", "open listeners"),
        *_count(states[DRY_RUN], "listener in a dry run", "listeners in a dry run"),
        *_count(len(units), "unit whose rules are not in force", "units whose rules are not in force"),
        *_count(len(unsafe), "unit that could give a user root", "units that could give a user root"),
        *_count(len(problems), "problem of a filter", "problems of filters"),
        *_count(len(audit["sets"]), "problem of a set", "problems of sets"),
        *_count(len(audit["containers"]), "problem of containers", "problems of containers"),
        *_count(len(audit["trials"]), "trial that is not confirmed", "trials that are not confirmed"),
        *_count(len(audit["unchecked"]), "thing that was not checked", "things that were not checked"),
    ]
    wide = sum(map(_is_wide, rows.values()))
    others = [
        *_count(wide, "filtered listener lets strangers in", "filtered listeners let strangers in"),
        *_count(states[PUBLIC], "listener is public", "listeners are public"),
        *_count(states[EPHEMERAL], "UDP socket counts as a client's", "UDP sockets count as clients'"),
    ]
    ok = "; ".join(["ok: no open port, and no problem", *others])
    return "\n".join([*lines, f"found: {', '.join(found)}" if found else ok])


def prometheus(audit: Record) -> str:
    states = Counter(each["state"] for each in audit["listeners"])
    exposed: dict[tuple[str, str, str], bool] = {}
    admitting: set[tuple[str, str, str]] = set()
    for each in audit["listeners"]:
        if each["state"] != EPHEMERAL:  # Each of those would be a new series.
            key = (each["address"], each["process"] or "", each["unit"] or "")
            exposed[key] = exposed.get(key, False) or each["state"] in (OPEN, DRY_RUN)
            admitting.update([key] if each["admits_strangers"] else ())
    families: dict[str, tuple[str, list[tuple[dict[str, str], int]]]] = {
        "findings": ("What makes audit exit with 1.", [({}, audit["findings"])]),
        "unchecked": ("Things that audit could not check.", [({}, len(audit["unchecked"]))]),
        "listeners": ("Listening sockets.", [({"state": state}, states[state]) for state in STATES]),
        "listener_open": (
            "1 when other hosts can reach the listener and nothing is dropped.",
            [(dict(zip(("address", "process", "unit"), key)), int(value)) for key, value in exposed.items()],
        ),
        "listener_admits_strangers": (
            "1 when nearly every address gets in, whether or not the listener has a filter.",
            [(dict(zip(("address", "process", "unit"), key)), int(key in admitting)) for key in exposed],
        ),
        "unit_filtered": (
            "1 when a unit that has rules has its filter, and 0 when it is stopped or the filter is missing.",
            [({"unit": each["unit"]}, int(each["state"] == IN_FORCE)) for each in audit["units"]],
        ),
        "unit_problem": (
            "1 when a unit's rules should be in force and are not, or when it could give a user root.",
            [({"unit": each["unit"]}, int(bool(each["problem"]))) for each in audit["units"]],
        ),
        "filter_problems": (
            "Problems that status names.",
            [({"name": each["name"], "unit": each["unit"] or ""}, len(each["problems"])) for each in audit["filters"]],
        ),
    }
    return "\n".join(line for name, family in families.items() for line in metric(f"audit_{name}", *family))
