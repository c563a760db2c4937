"""What `protect` does alike for all its targets."""

from __future__ import annotations

import copy
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Callable, Optional

from ...addresses import sets
from ...enforce import metadata
from ...enforce.stored import last_good
from ...enforce.stored.copies import Copies
from ...errors import Error, collected_warnings, say, warn
from ...rules import building, review
from ...rules.model import Policy
from ...rules.opening import Outline
from ...rules.reading import Reading
from ...rules.table import RULES
from ...systemd import checks, companion, tools, unit_syntax
from ...systemd.manager import systemctl
from ...systemd.origin import Origin
from ...systemd.units import Unit
from .. import safety
from ..apply import Caution
from ..hooks import future_cgroup
from . import companion_unit, drop_ins, storage

Texts = dict[str, Optional[str]]  # By a drop-in's path under /etc. None means that there is no such file.

_LINES_OF_CAUSE = 3
_TEMPORARY = ("/tmp/", "/var/tmp/", "/run/", "/dev/shm/")
_NO_RULES = "no rules; give some, like --allow localhost"


def ignore_hangups() -> None:
    """Losing the terminal halfway must not leave sshd stopped. Child processes inherit this."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def read_fetching(read: Callable[[], Policy]) -> Policy:
    """Read rules, and fetch each set in them that was never fetched."""
    fetched = set()
    while True:
        try:
            return read()
        except sets.NeverFetched as missing:
            if missing.name in fetched:
                raise
            fetched.add(missing.name)
            say(f"fetching @{missing.name}")
            sets.fetch_missing(missing.name)


def with_drop_in(unit: Unit, path: str, text: str) -> Unit:
    """The unit as its next start will read it, with the other drop-ins before and after this one."""
    name = os.path.basename(path)

    def rank(file: str) -> str:
        return "" if file == unit.paths[0] else os.path.basename(file)

    changed = copy.copy(unit)
    lines = [line for line in unit.lines if rank(line.path) != name] + unit_syntax.parse(text, path)
    changed.lines = sorted(lines, key=lambda line: rank(line.path))
    changed.paths = sorted([*(file for file in unit.paths if rank(file) != name), path], key=rank)
    ours = {(line.section, line.key) for line in lines if line.path == path and line.key in RULES}
    for line in changed.lines:
        if rank(line.path) > name and not line.value and (line.section, line.key) in ours:
            raise Error(f"{line.place}: this would clear the new {line.key}= rules; remove the line")
    return changed


def judge(unit: Unit) -> Policy:
    """The rules of a unit from with_drop_in(). It prints the warnings about them."""
    policy = read_fetching(lambda: building.build(unit.settings(), False, _NO_RULES, slots=checks.own_slots(unit)))
    metadata.image(policy, Origin([]), unit.name)  # It refuses rules that fit no table.
    for warning in dict.fromkeys((*policy.warnings, *review.surprises(policy), *review.at_start(policy))):
        warn(warning)
    for path in policy.files.stamps:
        if path.startswith(_TEMPORARY):
            warn(f"{path} may be gone after a reboot, which could lock you out; keep it in /etc/alfwrapper instead")
    return policy


def check_opening(unit: Unit, policy: Policy) -> None:
    """Against the rules in the unit's present files, which hold even while nothing of it runs."""
    if not unit.has_our_section:
        return  # Any copy of earlier rules is from a drop-in that was deleted by hand.
    try:
        with collected_warnings():
            earlier = last_good.read(Origin([], unit=unit.name, unit_files=tuple(unit.paths)), unit.name)
    except Error:
        return
    safety.check_opening(Outline.of(earlier), Reading.of(earlier), policy, policy.slots, typed=True)


def _last_words(units: Iterable[str], since: float) -> str:
    """systemctl only says that a job failed. The cause is in what the units' programs wrote."""
    matches = [f"_SYSTEMD_UNIT={unit}" for each in units for unit in (each, companion.name_for(each))]
    command = ["journalctl", "-q", "-o", "cat", f"--since=@{since:.6f}", "_TRANSPORT=stdout", *matches]
    try:
        tools.run("journalctl", "--sync")
        lines = tools.run(*command).stdout.splitlines()
    except OSError:
        return ""
    lines = [line for line in lines if not line.startswith("alfwrapper: warning: ")]
    ours = [place for place, line in enumerate(lines) if line.startswith("alfwrapper: ")]
    said = lines[ours[-1] :][:_LINES_OF_CAUSE] if ours else lines[-_LINES_OF_CAUSE:]
    return " ".join(" ".join(said).removeprefix("alfwrapper: ").split())


class Protected(ABC):
    """A target that `protect` changes. An instance makes one change, from the state that it found.

    Only apply() and change() write files, because a trial's go to another folder. Those two, undo() and
    read_texts() take the files to be a unit's drop-ins, so other targets override them.
    """

    def __init__(self, name: str, paths: Iterable[str]) -> None:
        """`name` is what finding.by_name() takes. `paths` are all its files, and the first one holds the rules."""
        self.name, self.paths = name, tuple(paths)
        self.permanent, self.in_force = self.read_texts()
        self.is_trial = False
        self.caution = Caution.FORCED  # Only new rules are checked. A way back must always be open.
        self.policy: Policy | None = None  # The new rules, once they are checked.
        self.before_change: Callable[[], None] = lambda: None  # Runs after all checks, before anything is written.

    def read_texts(self) -> tuple[Texts, Texts]:
        """The permanent files, and those in force, which differ during a trial."""
        permanent = {path: storage.read(path) for path in self.paths}
        return permanent, {path: storage.read_in_force(path) for path in self.paths}

    @property
    def written_to(self) -> str:
        """The file that protect() puts the rules in."""
        return storage.trial_path(self.paths[0]) if self.is_trial else self.paths[0]

    @abstractmethod
    def protect(self, origin: Origin, force: bool) -> Policy | None:
        """Check the rules, compile them, and call change(). Returns all the rules in force, if the target takes any."""

    @abstractmethod
    def activate(self, texts: Texts) -> None:
        """Bring the running system in line with these drop-ins, which systemd has just loaded, and verify it."""

    def restore(self) -> None:
        """After a failed change, bring the running system back. The old drop-ins are loaded again."""
        self.activate(self.in_force)

    def report(self) -> list[str]:
        """More lines to print after protect()."""
        return []

    def check_undo(self) -> None:  # noqa: B027
        """Raise an error if undo() needs --force."""

    def rule_sections(self, origin: Origin, unit: Unit | None = None) -> str:
        """The text of the new rules, with the permanent ones that they do not replace."""
        # So that an error quotes the flag, and not a line that was never written. judge() sees the rules as a whole.
        added = read_fetching(lambda: origin.read(earlier=origin.settings())).settings
        return drop_ins.rule_sections(
            added, self.permanent[self.paths[0]], self.paths[0], unit.rule_lines() if unit else ()
        )

    def apply(self, texts: Texts) -> None:
        """Write these drop-ins, and bring the running system in line. Paths that are left out are removed."""
        texts = {**dict.fromkeys(self.paths), **texts}
        write = storage.write_trial if self.is_trial else storage.write_permanent
        for path, text in texts.items():
            write(path, text)
        if self.policy:
            Copies(self.name).save(self.policy, with_lists=False)  # Or the unit's start would judge them once more.
        systemctl("daemon-reload")
        self.activate(texts)

    def change(self, texts: Texts) -> None:
        """Like apply(), but all or nothing."""
        ignore_hangups()
        paths = list(dict.fromkeys((*self.paths, *texts)))
        old_files = {file: storage.read(file) for path in paths for file in (path, storage.trial_path(path))}
        for path in (path for path, text in texts.items() if companion.DEPENDENCY in (text or "")):
            future_cgroup.folder_name(service := drop_ins.unit_of(path))  # It refuses a name that has no sure place.
            companion_unit.provide(service)
        self.before_change()
        began = time.time()
        try:
            with Copies(self.name).restored_on_failure():
                self.apply(texts)
        except (Error, OSError) as error:
            said = _last_words(map(drop_ins.unit_of, paths), began)
            cause = f"{self.name} did not come up: {said}" if said else str(error)
            self.caution = Caution.FORCED
            try:
                for file, text in old_files.items():
                    if storage.read(file) != text:
                        storage.write(file, text)
                systemctl("daemon-reload")
                self.restore()
            except (Error, OSError) as second:
                raise Error(f"{cause}; the old files are back, but then {second}") from None
            raise Error(f"{cause}; all is back as it was") from None

    def undo(self) -> None:
        """Remove the drop-ins. They stay removed even if the unit then fails, or a broken unit could never be freed."""
        if not any((*self.permanent.values(), *self.in_force.values())):
            raise Error(f"{self.name} has no drop-in from `protect`; if it still has a filter, restart it")
        ignore_hangups()
        Copies(self.name).forget_rules()
        try:
            self.apply({})
        except Error as error:
            raise Error(f"the drop-ins of {self.name} are removed, but then {error}") from None
        for name in (name for name in map(drop_ins.unit_of, self.paths) if name.endswith(".service")):
            with suppress(Error):  # It fails for a companion that is not loaded.
                systemctl("reset-failed", "--", companion.name_for(name))
