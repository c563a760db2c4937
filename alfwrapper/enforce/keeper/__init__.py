"""The unprivileged processes that do what a filter cannot do alone. Most filters have none, and import only this."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...rules.table import KEEPER_KINDS

if TYPE_CHECKING:
    from ...addresses.ports import Ports
    from ...bpf.kernel_filter import KernelFilter
    from ...bpf.loader import Backend
    from ...kernel.sockets import Endpoint
    from ..metadata import Metadata
    from .starter import Starter


def is_missing(loaded: KernelFilter) -> bool:
    if KEEPER_KINDS.isdisjoint(loaded.label.kinds):
        return False
    from . import record

    return record.pid(loaded) is None


def prepare(
    backend: Backend,
    loaded: KernelFilter,
    known: Metadata,
    served: Sequence[Endpoint] = (),
    on: Sequence[socket.socket] = (),
    cgroup: str = "",
    ports: Ports | None = None,
) -> Starter | None:
    """None for a filter that needs no keeper. Starter explains the arguments."""
    if KEEPER_KINDS.isdisjoint(loaded.label.kinds):
        return None
    from .starter import Starter

    return Starter(backend, loaded, known, served, on, cgroup, ports)
