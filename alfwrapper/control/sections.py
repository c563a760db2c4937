"""Sections for ports that none of a program's sockets has. A typo there would leave the right port without them."""

from __future__ import annotations

from collections.abc import Collection

from ..addresses import ports
from ..enforce.stored import last_good
from ..enforce.targets.base import Job
from ..errors import Error, warn


def require_matched(job: Job, slots: Collection[int]) -> None:
    """A unit that has started before is only warned, because its rules may be older than this check."""
    for word in (word for section in job.policy.sections for word in str(section.ports).split()):
        if not any(map(ports.Ports.parse(word).covers, slots)):
            present = " ".join(map(ports.describe, sorted(set(slots))))
            fault = f"there are rules for port {word}, but the sockets have only {present}; correct or remove that port"
            if not last_good.has_started(job.unit):
                raise Error(fault)
            job.policy.files.problems.append(fault)
            warn(fault)
