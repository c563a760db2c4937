"""The running filters of a target of `protect`, and the rules that they have."""

from __future__ import annotations

from contextlib import suppress

from ...containers.rules import IMPLIED
from ...enforce import keeper, metadata, running
from ...enforce.metadata import Metadata
from ...enforce.targets.base import RunningFilter
from ...errors import Error
from ...rules.model import Setting
from ...systemd import kept_files
from .. import staleness
from . import target_names


def target_of(each: RunningFilter, known: Metadata) -> str:
    """The name under which `protect` changes a filter's rules. It is empty for one that was made in another way."""
    if each.loaded.owner != 0 or known.origin.xdp:
        return ""
    if known.unit.startswith(target_names.CONTAINER):  # Without a file, its rules are from labels.
        return known.unit if kept_files.exists(kept_files.path_of(known.unit)) else ""
    if not target_names.is_unit(known.unit):
        return known.unit
    return known.origin.unit if known.unit and "/" not in known.origin.unit else ""


def filters(name: str) -> list[RunningFilter]:
    found = []
    for each in running.own():
        with suppress(Error):
            if target_of(each, metadata.read(each.loaded)) == name:
                found.append(each)
    return found


def settings(known: Metadata) -> list[Setting]:
    """A filter from 0.2.0 has not kept them, so its files stand in."""
    return known.reading.settings or [each for each in known.origin.settings() if not each.is_gap]


def written_settings(each: RunningFilter) -> list[Setting]:
    """Of the filter on a container's cgroup, without the rules that they imply."""
    return [setting for setting in settings(metadata.read(each.loaded)) if setting.place != IMPLIED]


def is_up_to_date(each: RunningFilter) -> bool:
    """Whether loading its rules again would change nothing."""
    with suppress(Error, OSError):
        known = metadata.read(each.loaded)
        is_whole = all(attachment.is_whole for attachment in each.loaded.attachments)
        is_stale = any(staleness.changed_files(known.origin, known.stamps, known.sets))
        return is_whole and not (is_stale or known.problems or keeper.is_missing(each.loaded))
    return False
