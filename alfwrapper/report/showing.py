"""The rules in force, as the text of a rules file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..bpf.kernel_filter import now
from ..control.protect import changes, finding, in_force, rule_text, target_files, target_names, trials
from ..enforce import live, metadata, running
from ..enforce.targets.base import RunningFilter
from ..enforce.targets.container import source_of
from ..errors import Error, printable
from ..rules.model import Setting
from ..rules.table import RULES, path_of


class Shown(NamedTuple):
    target: str  # Empty for a filter that `protect` cannot change.
    settings: list[Setting]
    notes: list[str]


def _needed_files(settings: list[Setting], known: metadata.Metadata | None) -> list[str]:
    paths = [os.path.abspath(path_of(each)) for each in settings if RULES[each.key].is_path]
    paths += [path for path, _ in known.reading.sets.values() if path.startswith("/etc/")] if known else []
    return [f"It needs {path}" for path in dict.fromkeys(paths)]


def _of_filter(each: RunningFilter) -> Shown:
    """Another user's rules may hold secrets, and name files that only they vouch for."""
    known = metadata.read(each.loaded)
    if not each.is_own:
        return Shown("", [], [f"The filter {each.name} is another user's:", *known.summary])
    target, settings = in_force.target_of(each, known), in_force.settings(known)
    notes = [] if target else [f"The filter {each.name} was not made by `protect`."]
    if source := known.origin.container:
        written = in_force.written_settings(each)
        settings = finding.by_name(target).rules_in_force() if target else written
        cause = "has these rules from its labels:" if written else "has no rules, so the machine closes it."
        notes = [] if target else [f"The container {source.container.name} {cause}"]
    if target and not in_force.is_up_to_date(each):
        notes.append(
            f"Its files differ from what is in force, or it has a problem; see `alfwrapper status {each.name}`."
        )
    if target and any(entry.listing(now()) for entry in live.read(each.loaded).values()):
        notes.append(f"It also has bans or allows that are not rules; `alfwrapper status {each.name}` lists them.")
    return Shown(target, settings, notes + _needed_files(settings, known))


def _of_stopped(name: str) -> Shown:
    settings = finding.by_name(name).rules_in_force()
    notes = [] if name == target_names.CONTAINERS else ["No filter has these rules now. They hold from its next start."]
    return Shown(name, settings, notes + _needed_files(settings, None))


def _protected() -> list[str]:
    return list(changes.protected_units()) if os.geteuid() == 0 else []


def one(name: str) -> Shown:
    try:
        source = source_of((found := running.find(name)).loaded)
        return _of_filter(running.find(source.container.unit) if source and source.is_outer else found)
    except running.NoSuchFilter:
        spellings = (name, f"{name}.service", f"{name}.socket", target_names.CONTAINER + name)
        for target in (each for each in spellings if each in _protected()):
            return _of_stopped(target)
        raise


def every(failures: list[str]) -> Iterator[Shown]:
    """One that cannot be read does not hide the others."""
    seen = set()
    for each in running.every():
        if (source := source_of(each.loaded)) and source.is_outer:  # Its rules follow from the container's.
            continue
        try:
            shown = _of_filter(each)
        except Error as error:
            failures.append(str(error))
            continue
        if not shown.target or shown.target not in seen:
            seen.add(shown.target)
            yield shown
    protected = _protected()
    if any(name == target_names.MACHINE or name.startswith(target_names.CONTAINER) for name in protected):
        seen.add(target_names.CONTAINERS)  # Those turn labels on too, and unlike this one can be put on trial.
    for name in (name for name in protected if name not in seen):
        try:
            yield _of_stopped(name)
        except Error as error:
            failures.append(str(error))


def _is_on_trial(target: str) -> bool:
    with suppress(Error, OSError):
        return any(trial.unit == target for trial in trials.every())
    return False


def text(shown: Shown, is_alone: bool) -> str:
    """Among others, rules with no target are comments, so that `protect` does not give them to the one before."""
    notes = ["These rules are on trial."] * _is_on_trial(shown.target) + shown.notes
    rules = rule_text.write(rule_text.entry(each, in_unit=False) for each in shown.settings)
    rows = rules.removeprefix("\n").splitlines()
    if not (shown.target or is_alone):
        notes, rows = notes + list(filter(None, rows)), []
    header = [target_files.header(shown.target)] if shown.target else []
    return "".join(f"{printable(row)}\n" for row in (*header, *(f"# {note}" for note in notes), *rows))
