"""The name of a new filter."""

from __future__ import annotations

from itertools import chain, count

from ..errors import Error
from . import running
from .base import Job


def free_name(job: Job, number: int) -> str:
    """`number` tells the filter from another one with the same default name: a port, for example."""

    def is_taken(name: str) -> bool:
        return any(running.own(name))

    if job.name_is_chosen and is_taken(job.name):
        raise Error(f"--name {job.name}: a running filter has this name; pick another")
    stem = f"{job.name[:44]}-{number}"
    return next(name for name in chain((job.name, stem), (f"{stem}-{n}" for n in count(2))) if not is_taken(name))
