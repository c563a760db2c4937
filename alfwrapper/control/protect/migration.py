"""Brings the drop-ins that earlier releases wrote up to date. Running filters are not touched."""

from __future__ import annotations

import re

from ...errors import Error
from ...systemd import calls, companion, unit_syntax
from ...systemd.units import NoSuchUnit, Unit
from ..hooks import future_cgroup
from . import companion_unit, drop_ins, storage, trials

# What format 2 put around a service's hook.
_TIMEOUT = r"(?m)^(\[Service\]\n)TimeoutStartSec=10min\n"
_COMMENT = "# The unit's own ExecStartPre= runs before ours, and may listen for a moment, as `nginx -t` does.\n"


def _without_hooks(text: str, path: str) -> str:
    """Empty if it has none."""
    rows = re.split(r"(?<=\n)", text)
    hooks = [line for line in unit_syntax.parse(text, path) if calls.parse(line).words[:1] == ("attach",)]
    for line in hooks:
        words = calls.parse(line).words
        is_as_written = words == ("attach", "--unit", "%n") or words[:-1] == ("attach", "--verify", "--unit")
        if not is_as_written or line.value not in "".join(rows[line.number - 1 : line.number]):
            raise Error(f"{line.place}: this hook was edited; replace it with {companion.ADVICE} in [Unit]")
        rows[line.number - 1] = ""
    return "".join(rows).replace(_COMMENT, "") if hooks else ""


def _unit(name: str) -> Unit | None:
    """None for a drop-in that has outlived its unit, which may be installed again."""
    try:
        return Unit(name, user=False)
    except NoSuchUnit:
        return None


def migrated(text: str, path: str) -> str:
    """The admin may have edited the file, so all that `protect` did not write stays as it is."""
    name, old_format = drop_ins.unit_of(path), unit_syntax.format_of(text)
    unit, body = _unit(name), re.sub(r"(?m)^# Format [0-9]+\s*\n", "", text, count=1)
    if name.endswith(".socket"):
        if old_format == 1 and unit:
            body = body.replace("[Socket]\n", f"[Socket]\n{drop_ins.timeout_line(unit)}", 1)
    elif rest := _without_hooks(text, path):
        future_cgroup.folder_name(name)
        if unit:
            companion.require_reachable_network(unit)
        if old_format == 2:
            rest = re.sub(_TIMEOUT, r"\1", rest.replace("# Format 2\n", "", 1), count=1)
        rest = re.sub(r"(?m)^\[Service\]\n(?=\s*(^\[|\Z))", "", rest.removeprefix(drop_ins.NOTICE))
        body = drop_ins.companion_section(name) + rest
        owner = drop_ins.owner(path)
        if owner != name and "\nDryRun=" in (storage.read(drop_ins.rules_path(owner)) or ""):
            body += drop_ins.DRY_RUN
    return drop_ins.HEADER + body.removeprefix(drop_ins.NOTICE)


def migrate(path: str) -> bool:
    """A permanent drop-in, and a trial's of the same name. Returns whether systemd must be reloaded."""
    changes = {}
    for file in (path, storage.trial_path(path)):
        if (text := storage.read(file)) and text != storage.HIDDEN and unit_syntax.format_of(text) < drop_ins.FORMAT:
            changes[file] = text, migrated(text, file)
    for file, (old, new) in changes.items():
        if companion.DEPENDENCY in new:
            companion_unit.provide(drop_ins.unit_of(file))
        storage.write(file, new)
        trials.rewrite_earlier(file, old, new)
    return bool(changes)
