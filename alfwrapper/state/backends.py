"""Which way to the kernel is open to this process."""

from __future__ import annotations

import os

from ..bpf.loader import Backend, Loader
from ..kernel import privileges

ENABLE_BROKER = "an admin can enable the broker: `systemctl enable --now alfwrapper-broker.socket`"


def broker_listens() -> bool:
    from ..broker.client import is_listening

    return is_listening()


def broker() -> Backend | None:
    from ..broker.client import Broker

    return Broker() if os.geteuid() != 0 and broker_listens() else None


def to_find() -> Backend | None:
    """Only CAP_SYS_ADMIN may open programs by their id."""
    return Loader(os.geteuid()) if privileges.has(privileges.SYS_ADMIN) else broker()
