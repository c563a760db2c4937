"""Puts a filter's programs on the hooks of a cgroup, and takes them off.

The hooks can only be changed one by one. The ingress program goes on last and comes off first, so while it is on,
all are. A program takes its predecessor's place in one step, so no hook ever has two.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from ..kernel import bpf
from .kernel_filter import KernelFilter
from .stock import ON_CGROUP


def programs_on(cgroup: bpf.Descriptor, loaded: KernelFilter) -> dict[str, bpf.Program]:
    """If the filter has any there, this needs CAP_SYS_ADMIN."""
    is_there = os.fstat(cgroup.fd).st_ino in (each.id for each in loaded.attachments)
    return {
        name: program
        for name, variant in (ON_CGROUP.items() if is_there else ())
        for program in bpf.Program.every(bpf.attached_ids(cgroup, variant.hook))
        if loaded.id in program.map_ids()
    }


def attach(cgroup: bpf.Descriptor, programs: dict[str, bpf.Program], present: dict[str, bpf.Program]) -> None:
    """`present` are the filter's programs that are there now."""
    try:
        for name, program in programs.items():
            program.attach_to(cgroup, hook := ON_CGROUP[name].hook, present.get(name))
            if program.id not in bpf.attached_ids(cgroup, hook):
                raise OSError(errno.ENOENT, "it was detached at once")
    except BaseException:
        # Old and new programs do the same, since they share their table. So only a first attach is taken back.
        for name, program in () if present else reversed(programs.items()):
            with suppress(OSError):
                program.detach_from(cgroup, ON_CGROUP[name].hook)
        raise


def detach(cgroup: bpf.Descriptor, loaded: KernelFilter) -> None:
    for name, program in reversed(programs_on(cgroup, loaded).items()):
        program.detach_from(cgroup, ON_CGROUP[name].hook)
