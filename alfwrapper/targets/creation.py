"""The steps of making a filter that all targets share."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..bpf.image import TableImage
from ..bpf.kernel_filter import KernelFilter
from ..bpf.loader import Backend
from ..errors import Error, warn
from ..kernel.sockets import Endpoint
from .base import Job
from .naming import free_name

if TYPE_CHECKING:
    from ..keeper.starter import KeeperStarter


@contextmanager
def new_filter(
    backend: Backend, job: Job, image: TableImage, variants: list[str], number: int, on: Sequence[socket.socket] = ()
) -> Iterator[KernelFilter]:
    """A filter that is ready for its first packet. Attach it inside the block. `number` is for free_name()."""
    loaded = backend.create(free_name(job, number), job.policy.kinds, variants, on, image.pages)
    if not set(job.policy.kinds) <= set(loaded.label.kinds):
        raise Error("the broker is older than these rules; ask an admin to run `systemctl restart alfwrapper-broker`")
    image.write(loaded["table"])
    if "keeper" in loaded:
        from ..keeper.starter import prime

        prime(loaded)
    yield loaded
    if named := {name for part in job.policy.parts for name in (*part.interfaces, *part.trusted_interfaces)}:
        for name in sorted(named - {name for _, name in socket.if_nameindex()}):
            warn(f"there is no interface {name} yet; it will count when it appears")


def prepare_keeper(backend: Backend, loaded: KernelFilter, served: list[Endpoint]) -> KeeperStarter | None:
    """None for a filter whose rules need no keeper."""
    if "keeper" not in loaded:
        return None
    from ..keeper.starter import KeeperStarter

    return KeeperStarter(backend, loaded, served)
