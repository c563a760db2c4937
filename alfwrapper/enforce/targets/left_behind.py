"""Listeners that outlive their cgroup, as those in systemd's descriptor store do.

A socket stays in the cgroup that created it, and that cgroup's programs go on judging it after it is removed. They
can no longer be replaced, but their table can. So the service's next run gets the same filter on its new cgroup.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...bpf import backends
from ...bpf.kernel_filter import Attachment, KernelFilter
from ...kernel import cgroups, diag, leaf
from .. import metadata
from .base import RunningFilter, Survey, Target


class LeftBehind(Target):
    type = "cgroup"

    def __init__(self, attachment: Attachment, listeners: list[diag.Entry]) -> None:
        self._attachment, self.listeners = attachment, listeners

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[LeftBehind]:
        covered = (each for each in loaded.attachments if not each.guard)
        ended = (each for each in covered if not cgroups.exists(each.path, each.id) or leaf.is_unused(each.path))
        return [cls(each, found) for each in ended if (found := survey.listeners_by_cgroup.get(each.id))]

    def describe(self) -> dict[str, Any]:
        return {"cgroup": self._attachment.path}


def of_last_run(unit: str, source: str, name: str) -> Iterator[RunningFilter]:
    """`source` is the unit that the rules are read from, if any. Outside a unit, the name tells the filter."""
    survey = Survey()
    for backend, loaded in backends.own_filters(None if unit else name):
        if loaded.is_readable and (targets := LeftBehind.find(loaded, survey)):
            known = metadata.read(loaded)
            if (known.unit, known.origin.unit) == (unit, source):
                yield RunningFilter(backend, loaded, targets)
