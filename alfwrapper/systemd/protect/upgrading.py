"""Prepares units for their first start after an upgrade. It restarts nothing, and a failure is only a warning.

A new version cannot use the old one's compiled filters, and compiling at boot could exceed a unit's timeout.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob

from ...errors import Error, collected_warnings, warn
from ...parsing import ini
from ...state import starting
from ...targets import creation
from .. import checks
from ..manager import systemctl
from ..origin import Origin
from ..units import Unit, folders
from . import drop_ins, socket_unit, storage, trials


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        warn(f"{consequence}: {error}")


def _migrate(path: str) -> None:
    """From the first release's format. The admin may have edited the file, so lines are only added."""
    text = storage.read(path) or ""
    name = drop_ins.unit_of(path)
    section = "[Socket]\n" if name.endswith(".socket") else "[Service]\n"
    text = text.replace(section, section + drop_ins.timeout_line(Unit(name, user=False)), 1)
    storage.write(path, drop_ins.HEADER + text.removeprefix(drop_ins.NOTICE))


def _units_that_mention_us() -> list[str]:
    """A template stands for its enabled instances."""
    names: set[str] = set()
    enabled: set[str] = set()
    for folder in folders(user=False):
        enabled.update(map(os.path.basename, glob(f"{folder}/*.wants/*@*") + glob(f"{folder}/*.requires/*@*")))
        for pattern in ("*.socket", "*.service", "*.socket.d/*.conf", "*.service.d/*.conf"):
            for path in glob(f"{folder}/{pattern}"):
                with suppress(Error):
                    if "alfwrapper" in ini.read_text(path).lower():
                        names.add(drop_ins.unit_of(path) if path.endswith(".conf") else os.path.basename(path))
    instances = {name for name in enabled if f"{name.partition('@')[0]}@{os.path.splitext(name)[1]}" in names}
    return sorted(
        name for name in names | instances if "@." not in name and not name.endswith(("-.socket", "-.service"))
    )


def _precompile(name: str) -> None:
    unit = Unit(name, user=False)
    # The socket of a protected service gets that service's rules.
    lenders = [drop_ins.owner(path) for path in unit.paths if path.endswith(".service.conf")]
    if not (unit.rule_lines() or lenders):
        return
    source = unit.name if unit.rule_lines() else lenders[0]
    with collected_warnings():  # The unit's start reports them.
        policy = starting.read(Origin([], unit=source), source)
    if unit.name.endswith(".socket"):
        socket_unit.precompile(policy, checks.addresses(unit), is_guarded=not unit.accepts)
    else:
        creation.precompile(policy, ["cgroup"])


def main() -> int:
    with _only_warning("the drop-ins of `protect` were not updated"), trials.locked():
        old = [path for path in storage.every() if drop_ins.FORMAT not in (storage.read(path) or drop_ins.FORMAT)]
        for path in old:
            with _only_warning(f"{path} was not updated"):
                _migrate(path)
        if old and os.path.isdir("/run/systemd/system"):
            systemctl("daemon-reload")
    for name in _units_that_mention_us():
        with _only_warning(f"the filter of {name} was not compiled, and its next start may fail"):
            _precompile(name)
    return 0
