"""Reads a running filter's rules again."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from ..errors import Error
from ..process import listening
from ..rules import review, table
from ..rules.model import Policy
from ..state import files, judge, live, metadata
from ..systemd import checks
from ..systemd.origin import Origin
from ..targets.opening import opens_to_everyone
from ..targets.running import RunningFilter
from ..targets.swapping import replace
from . import lockout

_TRIES = 5


def _versions(origin: Origin) -> list[object]:
    found: list[object] = []
    for setting in origin.settings():
        found.append(setting)
        with suppress(OSError, ValueError):
            if table.RULES[setting.key].is_path:
                status = os.stat(table.path_of(setting))
                found.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return found


def _reload(target: RunningFilter, known: metadata.Metadata, force: bool) -> Policy:
    """A path unit misses what changes while it reloads, so this goes on until the files hold still."""
    policy = None
    for _ in range(_TRIES):
        versions = _versions(known.origin)
        candidate = known.origin.read()
        image = metadata.image(candidate, known.origin, known.unit)
        if _versions(known.origin) != versions:
            continue
        if not force and opens_to_everyone(target, candidate, image):
            raise Error(
                "these rules would open a closed port: every unlisted address would pass; add Deny=any, or use --force"
            )
        if not force and (session := lockout.session()):
            lockout.check_change(session, target.targets, partial(judge.under, candidate, live.read(target.loaded)))
        replace(target, policy := candidate, image)
        if _versions(known.origin) == versions:
            break
    if policy is None:
        raise Error("the files keep changing; write a new list beside the old one, then rename it")
    return policy


def _moved_sockets(target: RunningFilter, origin: Origin) -> bool:
    with suppress(Error):
        wanted = {(w.tcp, w.packed, w.port) for w in map(listening.endpoint, checks.addresses(origin.read_unit()))}
        return wanted != {(w.tcp, w.packed, w.port) for w in (entry.endpoint for entry in target.listeners)}
    return False


def reload(target: RunningFilter, force: bool) -> Policy:
    if not target.is_own:
        raise Error(f"{target.name}: root does not read files that another user names; reload it as that user")
    with files.locked(target.loaded):
        target = target.again()
        known = metadata.read(target.loaded)
        in_force = target.loaded["table"].id
        try:
            policy = _reload(target, known, force)
        except Error as error:
            kept = "the old" if target.loaded["table"].id == in_force else "the last good"
            raise Error(f"{error}; {kept} rules stay in force") from None
    policy.warnings += [*review.surprises(policy), *review.at_start(policy)]
    if policy.dry_run:
        policy.warnings.append("this is a dry run, so nothing is dropped")
    if known.origin.unit and _moved_sockets(target, known.origin):
        policy.warnings.append(f"a change to the Listen lines needs `systemctl restart {known.unit}`")
    return policy
