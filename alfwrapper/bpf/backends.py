"""The one place that chooses who makes and finds the kernel's objects: this process, or the broker."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..errors import Error, say
from ..kernel import privileges
from ..rules.model import Policy, Privilege
from .kernel_filter import KernelFilter
from .loader import Backend, Loader

ENABLE_BROKER = "an admin can enable the broker: `systemctl enable --now alfwrapper-broker.socket`"
_REFUSALS = {
    Privilege.BROKER: f"without privilege only address rules can be enforced; {ENABLE_BROKER}",
    Privilege.BPF: "this needs root or CAP_BPF; run it with sudo",
    Privilege.NET_ADMIN: "hearing other ports needs root; use signed or source-port knocks instead",
}


def broker_listens() -> bool:
    from .broker.client import is_listening

    return is_listening()


def _broker() -> Backend:
    from .broker.client import Broker

    return Broker()


def privilege() -> Privilege:
    """What this process has at its disposal."""
    if privileges.can_load():
        return Privilege.NET_ADMIN if privileges.has(privileges.NET_ADMIN) else Privilege.BPF
    return Privilege.BROKER if os.geteuid() != 0 and broker_listens() else Privilege.NONE


def require(policy: Policy, available: Privilege) -> None:
    for needed in sorted(_REFUSALS, reverse=True):
        if needed > available:
            policy.refuse(lambda rule: rule.privilege == needed, _REFUSALS[needed])  # noqa: B023


def for_loading(policy: Policy, available: Privilege, variants: list[str]) -> Backend:
    """`available` is at least Privilege.BROKER."""
    require(policy, available)
    if available == Privilege.BROKER:
        say("no CAP_BPF, so the broker loads the filter")
        return _broker()
    if not policy.filter:
        return Loader(os.geteuid())
    from .own_filter import OwnFilter

    return Loader(os.geteuid(), own=OwnFilter(policy, variants))


def for_stock_rules() -> Backend:
    return Loader(os.geteuid()) if privileges.can_load() else _broker()


def for_cgroup(policy: Policy | None = None) -> Backend:
    """Attaching to a cgroup takes CAP_NET_ADMIN as well as CAP_BPF."""
    if privilege() == Privilege.NET_ADMIN:
        return Loader(os.geteuid())
    if os.geteuid() == 0 or not broker_listens():
        raise Error(f"filtering a whole program needs root or the broker; run it with sudo, or {ENABLE_BROKER}")
    if policy:
        require(policy, Privilege.BROKER)
    return _broker()


def for_finding() -> Backend | None:
    """Only CAP_SYS_ADMIN may open programs by their id."""
    if privileges.has(privileges.SYS_ADMIN):
        return Loader(os.geteuid())
    return _broker() if os.geteuid() != 0 and broker_listens() else None


def own_filters(name: str | None = None, cgroup: str = "") -> Iterator[tuple[Backend, KernelFilter]]:
    """This user's, or none if this process cannot see them. Backend.every explains the arguments."""
    if backend := for_finding():
        yield from ((backend, loaded) for loaded in backend.every(name, cgroup) if loaded.owner == os.geteuid())


def require_for_finding() -> Backend:
    if backend := for_finding():
        return backend
    raise Error(f"filters can be seen by root, or through the broker; run this as root, or {ENABLE_BROKER}")
