"""What `protect` does alike for all its targets."""

from __future__ import annotations

import copy
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Callable, Optional, TypeVar

from ...enforce import metadata
from ...enforce.stored import last_good
from ...enforce.stored.copies import Copies
from ...enforce.targets.base import RunningFilter
from ...errors import Error, collected_warnings, say, warn
from ...rules import building, items, review
from ...rules.model import Policy, Setting
from ...rules.opening import Outline
from ...rules.reading import Reading
from ...rules.table import RULES
from ...systemd import checks, companion, tools, unit_syntax
from ...systemd.manager import systemctl
from ...systemd.origin import Origin
from ...systemd.units import Unit
from .. import safety
from ..apply import Caution
from . import companion_unit, drop_ins, edit_checks, in_force, rule_text, storage, target_names
from .editing import MODES, Edit, Editor, How

T = TypeVar("T")
Texts = dict[str, Optional[str]]  # By a drop-in's path under /etc. None means that there is no such file.

_LINES_OF_CAUSE = 3
_TEMPORARY = ("/tmp/", "/var/tmp/", "/run/", "/dev/shm/")
_NO_RULES = "no rules would be left; give some, like --allow localhost, or take the filter off with --undo"


def ignore_hangups() -> None:
    """Losing the terminal halfway must not leave sshd stopped. Child processes inherit this."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def read_fetching(read: Callable[[], T]) -> T:
    """Read rules, and fetch each set in them that was never fetched."""
    fetched = set()
    while True:
        try:
            return read()
        except Error as missing:
            from ...addresses import sets

            if not isinstance(missing, sets.NeverFetched) or missing.name in fetched:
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
    for file in (file for file in unit.paths if rank(file) == name):
        changed.forget_faults_in(file)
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
    return judged(lambda: building.build(unit.settings(), False, _NO_RULES, slots=checks.own_slots(unit)), unit.name)


def judged(read: Callable[[], Policy], name: str) -> Policy:
    policy = read_fetching(read)
    metadata.image(policy, Origin([]), name)  # It refuses rules that fit no table.
    for warning in dict.fromkeys((*policy.warnings, *review.surprises(policy), *review.at_start(policy))):
        warn(warning)
    for path in policy.files.stamps:
        if path.startswith(_TEMPORARY):
            warn(f"{path} may be gone after a reboot, which could lock you out; keep it in /etc/alfwrapper instead")
    return policy


def _check_opening(unit: Unit, policy: Policy) -> None:
    """Against the rules in the unit's present files, which hold even while nothing of it runs."""
    if not unit.has_our_section:
        safety.check_against_machine(policy, None)
        return  # Any copy of earlier rules is from a drop-in that was deleted by hand.
    try:
        with collected_warnings():
            earlier = last_good.read(Origin([], unit=unit.name, unit_files=tuple(unit.paths)), unit.name)
    except Error:
        safety.check_against_machine(policy, None)
        return
    safety.check_against_machine(policy, metadata.of(earlier, Origin([]), unit.name))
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


class Protected:
    """A target that `protect` changes. An instance makes one change, from the state that it found.

    Only apply() and change() write files, because a trial's go to another folder.
    """

    def __init__(self, name: str, paths: Iterable[str]) -> None:
        """`name` is what finding.by_name() takes. `paths` are all its files, and the first one holds the rules."""
        self.name, self.paths = name, tuple(paths)
        self.permanent, self.in_force = self.read_texts()
        self.is_trial = False
        self.edit = Edit(How.REPLACE, [])  # What was asked for.
        self._rewrites_rules = True
        self.caution = Caution.FORCED  # Only new rules are checked. A way back must always be open.
        self.policy: Policy | None = None  # The new rules, once they are checked.
        self.announce: Callable[[Policy], None] = lambda policy: None  # For checked rules that change something.

    def read_texts(self) -> tuple[Texts, Texts]:
        """The permanent files, and those in force, which differ during a trial."""
        permanent = {path: storage.read(path) for path in self.paths}
        return permanent, {path: storage.read_in_force(path) for path in self.paths}

    @property
    def written_to(self) -> str:
        """The file that change() puts the rules in."""
        return storage.trial_path(self.paths[0]) if self.is_trial else self.paths[0]

    @property
    def is_forced(self) -> bool:
        return self.caution is Caution.FORCED

    def plan(self) -> Texts:
        """Check the rules, compile them, and set `policy`. Returns the files for change(), and changes nothing."""
        raise NotImplementedError

    def activate(self, texts: Texts) -> None:
        """Bring the running system in line with these drop-ins, which systemd has just loaded, and verify it."""
        raise NotImplementedError

    def restore(self) -> None:
        """After a failed change, bring the running system back. The old drop-ins are loaded again."""
        self.activate(self.in_force)

    def report(self) -> list[str]:
        """More lines to print after change()."""
        return []

    def load_files(self) -> None:
        """After they are written, and before activate()."""
        systemctl("daemon-reload")

    def cause_of(self, error: Error | OSError, since: float) -> str:
        """Why a change failed."""
        said = _last_words(map(drop_ins.unit_of, self.paths), since)
        return f"{self.name} did not come up: {said}" if said else str(error)

    @property
    def has_files(self) -> bool:
        """The mark of an --undo that was killed counts as one."""
        texts = (*self.permanent.values(), *self.in_force.values())
        return any(text is not None for text in texts) or os.path.exists(storage.undo_mark(self.name))

    @property
    def is_on_trial(self) -> bool:
        return self.in_force != self.permanent

    def read_unit(self) -> Unit | None:
        """The unit that has the rules, if the target is one."""
        return None

    def written_rules(self) -> list[Setting]:
        """Those that `protect` has written, without any line that cannot be read."""
        entries, _ = rule_text.read(self.in_force[self.paths[0]] or "", self.paths[0], self.read_unit())
        return [each.setting for each in entries if each.written]

    def rules_in_force(self) -> list[Setting]:
        """Those of its running filter, or else those that it would start with."""
        with suppress(Error):
            for each in in_force.filters(self.name):
                return in_force.settings(metadata.read(each.loaded))
            if (unit := self.read_unit()) and checks.attaches_rules(unit):
                return [each for each in unit.settings() if not each.is_gap]
        return self.written_rules()

    def has_all_filters(self, filters: list[RunningFilter]) -> bool:
        """Whether these running filters are all that the target needs now."""
        return bool(filters)

    def is_up_to_date(self, planned: Texts) -> bool:
        """After plan(): whether the files and the filters would stay as they are."""
        if self._rewrites_rules or self.is_on_trial or self.permanent[self.paths[0]] is None:
            return False
        for path in self.paths:
            if drop_ins.frame(planned.get(path), path) != drop_ins.frame(self.permanent[path], path):
                return False
        filters = in_force.filters(self.name)
        return all(map(in_force.is_up_to_date, filters)) and self.has_all_filters(filters)

    def rule_sections(self, unit: Unit | None = None) -> str:
        """The text of the new rules, with the earlier ones that stay. Without a `unit`, it is for a rules file."""
        path, edit = self.paths[0], self.edit
        is_closed, builds_on_trial = self.name == target_names.MACHINE, edit.how in (How.ADD, How.REMOVE)
        if builds_on_trial and self.is_on_trial and not self.is_trial:
            typed = target_names.as_typed(self.name)
            raise Error(f"{typed} is on trial; add --try to go on with it, or keep it with `protect --confirm {typed}`")
        if builds_on_trial:
            read_fetching(lambda: edit_checks.require_readable(edit))
        elif not is_closed or any(each.key not in MODES for each in edit.settings):
            read_fetching(lambda: edit_checks.build_alone(edit, is_closed))
        entries, faults = rule_text.read((self.in_force if builds_on_trial else self.permanent)[path] or "", path, unit)
        lines = unit.rule_lines() if unit else []
        others = [line for line in lines if os.path.basename(line.path) != os.path.basename(path)]
        editor = Editor(entries, unit_syntax.settings(others, unit.expand) if unit else [], bool(unit), is_closed)
        changed = editor.apply(edit, faults)
        before, after = (items.of(each.setting for each in found).keys() for found in (entries, changed))
        self._rewrites_rules = bool(faults) or before != after
        return rule_text.write(changed)

    def check_drop_in(self, present: Unit, text: str) -> tuple[Unit, Policy]:
        """The unit with this text in the drop-in for its rules, and the rules that it then has."""
        unit = with_drop_in(present, self.paths[0], text)
        policy = self.policy = judge(unit)
        if not self.is_forced:
            _check_opening(present, policy)
        checks.require_enforced(unit)
        return unit, policy

    def apply(self, texts: Texts) -> None:
        """Write these drop-ins, and bring the running system in line. Paths that are left out are removed."""
        texts = {**dict.fromkeys(self.paths), **texts}
        write = storage.write_trial if self.is_trial else storage.write_permanent
        for path, text in texts.items():
            write(path, text)
        if self.policy:
            Copies(self.name).save(self.policy, with_lists=False)  # Or the unit's start would judge them once more.
        self.load_files()
        self.activate(texts)

    def change(self, texts: Texts) -> None:
        """Like apply(), but all or nothing. Call ignore_hangups() first."""
        old_files = {file: storage.read(file) for path in self.paths for file in (path, storage.trial_path(path))}
        for path, text in texts.items():
            if companion.DEPENDENCY in (text or ""):
                companion_unit.provide(drop_ins.unit_of(path))
        began = time.time()
        try:
            with Copies(self.name).restored_on_failure():
                self.apply(texts)
        except (Error, OSError) as error:
            cause = self.cause_of(error, began)
            self.caution = Caution.FORCED
            try:
                for file, text in old_files.items():
                    if storage.read(file) != text:
                        storage.write(file, text)
                self.load_files()
                self.restore()
            except (Error, OSError) as second:
                raise Error(f"{cause}; the old files are back, but then {second}") from None
            raise Error(f"{cause}; all is back as it was") from None

    def undo(self) -> None:
        """Remove the drop-ins. They stay removed even if the unit then fails, or a broken unit could never be freed."""
        if not self.has_files:
            raise Error(f"{self.name} has no drop-in from `protect`; if it still has a filter, restart it")
        ignore_hangups()
        Copies(self.name).forget_rules()
        try:
            self.apply({})
        except Error as error:
            raise Error(f"the rules of {self.name} are removed, but then {error}") from None
        for name in (name for name in map(drop_ins.unit_of, self.paths) if name.endswith(".service")):
            with suppress(Error):  # It fails for a companion that is not loaded.
                systemctl("reset-failed", "--", companion.name_for(name))
