"""The steps of `protect` and `protect --undo` that are the same for each kind of unit. The caller holds the lock."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from glob import glob
from typing import NamedTuple

from ...enforce.stored import last_good
from ...enforce.stored.copies import Copies
from ...errors import Error, warn
from ...files.storage import runtime_path, write_whole
from ...rules import items
from ...rules.items import Item
from ...systemd import kept_files
from ...systemd.manager import systemctl
from .. import logins
from ..apply import Caution
from ..containers import switching
from ..hooks import boot
from . import drop_ins, edit_checks, finding, in_force, kept_entries, storage, target_names, trials
from .base import Protected, Texts, ignore_hangups
from .editing import MODES, Edit, names_clients, scope_of


class Outcome(NamedTuple):
    """A change can add and remove nothing, as when it loads a list again or puts a lost filter back."""

    name: str
    is_changed: bool
    added: list[Item]
    removed: list[Item]


def _idle_trial_path(name: str) -> str:
    """An empty file there says that the last --try had nothing to change, so that its --confirm succeeds."""
    return runtime_path(f"idle-trials/{name}")


def _remove_mark(path: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False


def _marked(folder: str) -> list[str]:
    return sorted(map(os.path.basename, glob(f"{folder}*")))


def _outcome(protected: Protected, texts: Texts, earlier: list[Item]) -> Outcome:
    later = list(items.of(protected.policy.settings if protected.policy else ()))
    if protected.policy:
        edit_checks.require_effect(protected.edit, set(earlier), protected.policy, protected.is_forced)
    added, removed = items.missing_from(earlier, later), items.missing_from(later, earlier)
    return Outcome(protected.name, bool(added or removed) or not protected.is_up_to_date(texts), added, removed)


def _finish(protected: Protected) -> None:
    _remove_mark(storage.undo_mark(protected.name))
    if not protected.is_trial:
        trials.close_all(protected.name)
    if not (policy := protected.policy):
        return
    last_good.remember(policy, protected.name)
    if any(each.refreshes for each in policy.address_sets.values()):
        from ...addresses.sets import TIMER

        try:
            systemctl("enable", "--now", TIMER)
        except Error as error:
            warn(f"the sets will not be refreshed: {error}")


def protect(protected: Protected, force: bool, trial_seconds: float | None, only_looks: bool) -> Outcome:
    """With `only_looks`, it stops after the checks, as it does when there is nothing to change."""
    trials.require_no_other(protected)
    protected.caution = Caution.FORCED if force else Caution.TYPED
    protected.is_trial = bool(trial_seconds)
    earlier = list(items.of(protected.rules_in_force()))
    if not only_looks:
        _remove_mark(_idle_trial_path(protected.name))
    texts = protected.plan()
    outcome = _outcome(protected, texts, earlier)
    if outcome.is_changed and protected.policy:
        protected.announce(protected.policy)
    if only_looks:
        return outcome
    if outcome.is_changed:
        ignore_hangups()
        with trials.trying(protected, trial_seconds) if trial_seconds else nullcontext():
            protected.change(texts)
        _finish(protected)
    elif trial_seconds:
        write_whole(_idle_trial_path(protected.name), b"")
    return outcome


def clients_replaced(protected: Protected, edit: Edit) -> list[Item]:
    """The rules for named clients that new ones would take the place of. Allow=any names nobody."""
    given = items.of(edit.rules)
    earlier = [item for item in items.of(protected.written_rules()) if names_clients(item)]
    scopes = {scope_of(item) for item in items.missing_from(earlier, given) if item.key not in MODES}
    scopes -= {scope_of(item) for item in given if item.value == "any"}
    return [item for item in items.missing_from(given, earlier) if scope_of(item) in scopes]


def tried_targets() -> list[str]:
    """The machine is last, so that it never outlasts the trial of a service that it needs for a login."""
    names = {*(trial.unit for trial in trials.every()), *_marked(_idle_trial_path(""))}
    return sorted(names, key=lambda name: (name == target_names.MACHINE, name))


def confirm(name: str) -> str:
    """Returns the file that now holds the rules, or nothing if the trial had nothing to change."""
    return "" if _remove_mark(_idle_trial_path(name)) else trials.confirm(name)


def outcome_of_undo(name: str) -> Outcome:
    """What undo() would do. A unit that cannot be read must not stop that."""
    with suppress(Error):
        protected = finding.by_name(name)
        return Outcome(name, protected.has_files, [], list(items.of(protected.written_rules())))
    return Outcome(name, True, [], [])


def _remove_files(paths: list[str]) -> None:
    ignore_hangups()
    for path in paths:
        storage.write_permanent(path, None)
    systemctl("daemon-reload")


def undo(name: str, force: bool = False) -> None:
    mark = storage.undo_mark(name)
    own_files = [path for path in storage.every() if drop_ins.owner(path) == name]
    try:
        protected = finding.by_name(name)
    except Error as error:
        if not (own_files or os.path.exists(mark)):
            raise
        # The unit was masked, or its package was removed.
        _remove_files(own_files)
        warn(f"{name}: only its drop-ins were removed, and a running filter stays until it stops: {error}")
    else:
        trials.require_no_other(protected)
        if not force:
            for each in in_force.filters(name):
                logins.check_opening_kept(each.loaded, 0)
        if protected.has_files:
            with suppress(Error, OSError):  # A full /run must not stop the way back.
                write_whole(mark, b"")
        try:
            protected.undo()
        except Error:
            _remove_mark(mark)
            raise
        if left_over := [path for path in own_files if os.path.lexists(path)]:  # Its Service= has changed.
            _remove_files(left_over)
    trials.close_all(name)
    _remove_mark(_idle_trial_path(name))
    Copies(name).forget()
    kept_entries.forget_if_unprotected(name)
    _remove_mark(mark)


def protected_units() -> Iterator[str]:
    """Each target that has rules when its turn comes.

    The machine is first, or it would close the others' ports. Services come before sockets, which they include.
    """
    yield from dict.fromkeys([*([target_names.MACHINE] if boot.is_wanted() else []), *kept_files.targets()])
    yield from [target_names.CONTAINERS] if switching.is_on() else []
    names = {drop_ins.owner(path) for path in storage.every()}
    for name in sorted(names, key=lambda name: (name.endswith(".socket"), name)):
        if name in map(drop_ins.owner, storage.every()):
            yield name


def undoable_targets() -> Iterator[str]:
    """Those, and then each whose --undo was killed after it had removed the files."""
    yield from protected_units()
    yield from _marked(storage.undo_mark(""))
