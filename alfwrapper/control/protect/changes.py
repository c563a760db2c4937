"""The steps of `protect` and `protect --undo` that are the same for each kind of unit. The caller holds the lock."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import nullcontext

from ...addresses import sets
from ...enforce.stored import last_good
from ...enforce.stored.copies import Copies
from ...errors import Error, warn
from ...rules.model import Policy
from ...systemd.manager import systemctl
from ...systemd.origin import Origin
from ..apply import Caution
from . import drop_ins, finding, storage, trials
from .base import Protected, ignore_hangups


def protect(protected: Protected, origin: Origin, force: bool, trial_seconds: float | None) -> Policy | None:
    trials.require_no_other(protected)
    protected.caution = Caution.FORCED if force else Caution.TYPED
    with trials.trying(protected, trial_seconds) if trial_seconds else nullcontext():
        policy = protected.protect(origin, force)
    if not trial_seconds:
        trials.close_all(protected.name)
    if not policy:
        return None
    last_good.remember(policy, protected.name)
    if any(each.refreshes for each in policy.address_sets.values()):
        try:
            systemctl("enable", "--now", sets.TIMER)
        except Error as error:
            warn(f"the sets will not be refreshed: {error}")
    return policy


def _remove_files(paths: list[str]) -> None:
    ignore_hangups()
    for path in paths:
        storage.write_permanent(path, None)
    systemctl("daemon-reload")


def undo(name: str, force: bool = False) -> None:
    own_files = [path for path in storage.every() if drop_ins.owner(path) == name]
    try:
        protected = finding.by_name(name)
    except Error as error:
        if not own_files:
            raise
        # The unit was masked, or its package was removed.
        _remove_files(own_files)
        warn(f"{name}: only its drop-ins were removed, and a running filter stays until it stops: {error}")
    else:
        trials.require_no_other(protected)
        if not force:
            protected.check_undo()
        protected.undo()
        if left_over := [path for path in own_files if os.path.lexists(path)]:  # Its Service= has changed.
            _remove_files(left_over)
    trials.close_all(name)
    Copies(name).forget()


def protected_units() -> Iterator[str]:
    """Each unit that has a drop-in when its turn comes. Services are first, since they include their sockets."""
    names = {drop_ins.owner(path) for path in storage.every()}
    for name in sorted(names, key=lambda name: (name.endswith(".socket"), name)):
        if name in map(drop_ins.owner, storage.every()):
            yield name
