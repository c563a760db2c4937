"""The steps of making a filter that all targets share."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from ...addresses.ports import Ports
from ...bpf import backends
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import Backend, Loader
from ...errors import Error, warn
from ...kernel import links
from ...kernel.sockets import Endpoint
from ...rules.model import Policy
from ..naming import free_name
from ..stored import kept
from .base import Job

if TYPE_CHECKING:
    from ..keeper.starter import KeeperStarter


@contextmanager
def new_filter(
    backend: Backend,
    job: Job,
    image: TableImage,
    variants: list[str],
    number: int,
    on: Sequence[socket.socket] = (),
    name: str = "",
) -> Iterator[KernelFilter]:
    """A filter that is ready for its first packet. Attach it inside the block.

    `number` is for free_name(). `name` is that of a filter which this one replaces.
    """
    with nullcontext(name) if name else free_name(job, number) as chosen:
        loaded = backend.create(chosen, job.policy.kinds, variants, on, image.pages)
        if not set(job.policy.kinds) <= set(loaded.label.kinds):
            fix = "ask an admin to run `systemctl restart alfwrapper-broker`"
            raise Error(f"the broker is older than these rules; {fix}")
        image.write(loaded["table"])
        if not name:
            kept.restore(loaded, job.unit)
        if "keeper" in loaded:
            from ..keeper.starter import prime

            prime(loaded)
        yield loaded
    review_interfaces(job.policy, loaded)


def review_interfaces(policy: Policy, loaded: KernelFilter) -> None:
    """Warn of each interface in the rules that no packet can match at present."""
    if "links" not in loaded:
        return
    from ..keeper.interfaces import capacity

    for name in sorted({name for part in policy.parts for name in (*part.interfaces, *part.trusted_interfaces)}):
        if not (link := links.by_name(name)):
            warn(f"there is no interface {name} yet; it will count when it appears")
        elif link.master and (master := links.by_index(link.master)):
            warn(f"{name} is part of {master.name}, so its packets count as arriving there; name {master.name} instead")
        elif name not in link.names[: capacity(loaded.maps)]:
            warn(f"this filter cannot match the alternative name {name}; write {link.name} instead")


def precompile(policy: Policy, variants: list[str]) -> KernelFilter:
    """Compile all that these rules need, and have the verifier accept it. Nothing is attached."""
    backend = backends.for_loading(policy, backends.privilege(), [each for each in variants if each != "cgroup"])
    loaded = backend.create("precompile", policy.kinds, variants, [], 1)
    if "cgroup" in variants and isinstance(backend, Loader):
        backend.cgroup_programs(loaded)
    for variant, kind in (("sequence", "sequence"), ("tokens", "keys")):
        if kind in policy.kinds:
            backend.program(loaded, variant)
    return loaded


def prepare_keeper(
    backend: Backend,
    loaded: KernelFilter,
    served: list[Endpoint],
    unit: str,
    cgroup: str = "",
    token_ports: Ports | None = None,
    on: Sequence[socket.socket] = (),
) -> KeeperStarter | None:
    """None for a filter whose rules need no keeper. KeeperStarter explains the arguments."""
    if "keeper" not in loaded:
        return None
    from ..keeper.starter import KeeperStarter

    return KeeperStarter(backend, loaded, served, unit, cgroup, token_ports, on)
