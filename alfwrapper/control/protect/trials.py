"""Trials: changes that undo themselves unless they are confirmed in time.

A trial has a record under /run, and a watchdog service that waits for its deadline. However that service ends,
its ExecStopPost= takes back a trial whose record is still there. As a program, this module is both of those commands.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from glob import glob
from typing import NamedTuple

from ...enforce.stored.copies import Copies
from ...errors import Error, say, warn
from ...files import locks, own_copy
from ...files.storage import make_folder, read_record, runtime_path, write_record
from ...systemd.manager import UnitProperties, systemctl
from ...systemd.own_command import quote
from . import finding, kept_entries, machine, storage, target_names
from .base import Protected, Texts

_VERSION = 1
_WATCHDOG_PATH = "/run/systemd/system/alfwrapper-trial@.service"
_WATCHDOG = """\
[Unit]
Description=Trial of new alfwrapper rules
Documentation=man:alfwrapper(1)
CollectMode=inactive-or-failed

[Service]
Type=exec
ExecStart={command} wait %i
ExecStopPost={command} expire %i
TimeoutStopSec=30min
SyslogIdentifier=alfwrapper
"""


class Trial(NamedTuple):
    id: str
    unit: str
    paths: list[str]  # Its drop-ins, by their permanent paths.
    earlier: Texts  # The permanent drop-ins when it began.
    deadline: float = 0  # On the monotonic clock. It is 0 until the rules are in force, so half a trial ends at once.

    @property
    def service(self) -> str:
        return f"alfwrapper-trial@{self.id}.service"

    def save(self) -> None:
        make_folder(_folder(), 0o700)
        write_record(f"{_folder()}/{self.id}.json", _VERSION, self._asdict())

    def close(self) -> None:
        """Leave the drop-ins as they are now."""
        os.unlink(f"{_folder()}/{self.id}.json")
        with suppress(Error):  # It has ended already.
            systemctl("stop", "--no-block", self.service)


def _folder() -> str:
    return runtime_path("trials")


def locked() -> AbstractContextManager[None]:
    """One change at a time, so that a trial cannot end in the middle of another change."""
    return locks.held("protect", "another `alfwrapper protect`")


def every() -> list[Trial]:
    found = []
    for path in glob(f"{_folder()}/*.json"):
        try:
            found.append(Trial(**read_record(path, _VERSION)[0]))
        except TypeError:
            raise Error(f"{path}: this record of a trial is damaged; remove it, and run `protect` again") from None
    return found


def rewrite_earlier(path: str, old: str, new: str) -> None:
    """After a migration of a permanent drop-in, which must not count as an edit during a trial."""
    for trial in every():
        if trial.earlier.get(path) == old:
            trial._replace(earlier={**trial.earlier, path: new}).save()


def close_all(unit: str) -> None:
    for trial in every():
        if trial.unit == unit:
            trial.close()


def require_no_other(protected: Protected) -> None:
    """A service and its socket can share a drop-in."""
    for trial in every():
        if trial.unit != protected.name and set(trial.paths) & set(protected.paths):
            raise Error(f"{trial.unit} is on trial, and {protected.name} belongs to it; confirm or undo that first")


def _start_watchdog(trial: Trial) -> None:
    """Not with systemd-run: after a daemon-reload, systemd 252 garbles a transient unit's semicolons."""
    command = " ".join(map(quote, own_copy.python("control.protect.trials")))
    storage.write(_WATCHDOG_PATH, _WATCHDOG.format(command=command))
    systemctl("start", trial.service)


@contextmanager
def trying(protected: Protected, seconds: float) -> Iterator[None]:
    """Makes the change inside the block a trial. Its time starts when the block ends."""
    trial = Trial(os.urandom(4).hex(), protected.name, list(protected.paths), protected.permanent)
    try:
        trial.save()
        _start_watchdog(trial)
        yield
    except BaseException:
        # If the new drop-ins are still there, the record stays, and the watchdog takes them back at once.
        if trial in every() and all(storage.read_in_force(path) == text for path, text in protected.in_force.items()):
            trial.close()
        raise
    if not UnitProperties(trial.service).active:
        _take_back(trial)
        raise Error(f"the trial's timer stopped early; see `journalctl --unit {trial.service}`")
    trial._replace(deadline=time.monotonic() + seconds).save()
    for earlier in every():
        if earlier.unit == trial.unit and earlier.id != trial.id:
            earlier.close()


def confirm(unit: str) -> str:
    """Returns the path of the drop-in that now holds the rules."""
    trials = [trial for trial in every() if trial.unit == unit]
    if not trials or any(trial.deadline < time.monotonic() for trial in trials):
        again = f"alfwrapper protect {target_names.as_typed(unit)} --try"
        raise Error(f"{unit} is not on trial; if its time ran out, run `{again}` again")
    paths = trials[0].paths
    for path in (path for path in paths if storage.read(path) != trials[0].earlier[path]):
        raise Error(f"{path} was edited during the trial, and confirming would lose that; run `protect` again")
    with machine.confirming() if unit == target_names.MACHINE else nullcontext():
        for path in paths:
            storage.write(path, storage.read_in_force(path))
        for path in paths:
            storage.write(storage.trial_path(path), None)
        Copies(unit).end_trial(is_kept=True)
        close_all(unit)
    if target_names.is_unit(unit):
        systemctl("daemon-reload")
    return paths[0]


def _apply_earlier(protected: Protected, trial: Trial) -> None:
    try:
        protected.apply(protected.permanent)
    except Error as error:
        if protected.permanent == trial.earlier:
            raise
        warn(f"{trial.unit} goes back to its rules from before the trial, and may not start again: {error}")
        protected.is_trial = True  # So that the edit stays in its file.
        protected.apply(trial.earlier)


def _take_back(trial: Trial) -> None:
    Copies(trial.unit).end_trial(is_kept=False)
    try:
        # During a shutdown nothing can start. The files must go even so, since a soft reboot keeps /run.
        # It keeps the machine's filter too, which needs nothing started.
        if not target_names.is_unit(trial.unit):
            _apply_earlier(finding.by_name(trial.unit), trial)
        elif systemctl("show", "--value", "-p", "SystemState").strip() != "stopping":
            protected = finding.by_name(trial.unit)
            try:
                _apply_earlier(protected, trial)
            except Error as error:
                # The trial's rules must not stay. The unit's own start may cope, as it would after a reboot.
                warn(f"restarting {trial.unit}, because its earlier rules did not load: {error}")
                systemctl("try-restart", "--", trial.unit)
    finally:
        for path in trial.paths:
            storage.write(storage.trial_path(path), None)
        close_all(trial.unit)
    kept_entries.forget_if_unprotected(trial.unit)
    say(f"the trial of {trial.unit} was not confirmed, and is undone")


def main() -> int:
    step, wanted = sys.argv[1:]
    try:
        with locked():  # `protect` holds the lock until the deadline is set.
            trial = next((trial for trial in every() if trial.id == wanted), None)
            if trial and step == "expire":
                _take_back(trial)
    except (Error, OSError) as error:
        say(f"the trial did not end cleanly: {error}")
        return 1
    if trial and step == "wait":
        time.sleep(max(0, trial.deadline - time.monotonic()))
    return 0
