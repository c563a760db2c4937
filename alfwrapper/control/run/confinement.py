"""Puts the program that `run` starts into a cgroup of its own, with the filter or with a guard on it."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from ...bpf import backends
from ...bpf.kernel_filter import KernelFilter
from ...enforce import running
from ...enforce.targets import cgroup
from ...enforce.targets.base import Job
from ...errors import CompileError, Error, warn
from ...kernel import sockets
from ...kernel.leaf import Leaf
from ...rules.model import Policy
from ...systemd import own_unit


class Confinement:
    """Make it before the rules are read, and use it as a context, so that a failed start leaves no cgroup."""

    def __init__(self, required: bool) -> None:
        self._leaf: Leaf | None = None
        self._obstacle = ""
        try:
            backends.for_cgroup()
            if required:
                own_unit.enter_own_scope()
            self._leaf = Leaf()
        except Error as error:
            self._obstacle = str(error)

    def __enter__(self) -> Confinement:
        return self

    def __exit__(self, *_: object) -> None:
        if self._leaf:
            self._leaf.discard()  # It stays if this process is in it.

    @property
    def path(self) -> str:
        return self._leaf.path if self._leaf else ""

    def require(self, policy: Policy) -> None:
        """Outgoing rules cannot do without the cgroup."""
        if not self._leaf:
            policy.refuse(lambda rule: rule.is_outgoing, self._obstacle)

    def filter(self, job: Job, slots: set[int] | None = None) -> None:
        cgroup.require_supported(job.policy)
        if not self._leaf:
            raise Error(self._obstacle)
        cgroup.CgroupTarget.attach(job, cgroup.Cgroup(self._leaf.path, self._leaf.enter, slots))

    def guard(
        self,
        listeners: list[socket.socket],
        filters: list[KernelFilter],
        required: bool = False,
        addresses: Sequence[sockets.Endpoint] = (),
    ) -> None:
        """`filters` are those on the sockets, as far as they are known. `addresses` are for sockets not yet bound."""
        by_cookie = dict(zip(map(sockets.cookie, listeners), addresses or map(sockets.endpoint, listeners)))
        try:
            if not self._leaf:
                raise Error(self._obstacle)
            known = {cookie for loaded in filters for cookie in loaded.label.cookies}
            if not known >= by_cookie.keys():
                filters = [each.loaded for each in running.own() if by_cookie.keys() & set(each.loaded.label.cookies)]
            if not {cookie for loaded in filters for cookie in loaded.label.cookies} >= by_cookie.keys():
                raise Error("the filter is out of this user's reach; run this as root")
            for loaded in filters:
                if not any(self.path.startswith(f"{each.path}/") for each in loaded.attachments):
                    slots = (by_cookie[cookie].slot for cookie in loaded.label.cookies if cookie in by_cookie)
                    cgroup.guard(loaded, self._leaf.path, slots)
            self._leaf.enter()
        except (Error, OSError) as error:
            if required or isinstance(error, CompileError):
                raise
            ports = ", ".join(map(str, sorted({where.port for where in by_cookie.values()})))
            cause = str(error).partition(";")[0] if isinstance(error, Error) else os.strerror(error.errno or 0)
            warn(f"if the program binds port {ports} by itself, that socket will have no filter: {cause}")
