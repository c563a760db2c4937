"""Starts a keeper or a logger, and is the first thing that either does."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...errors import Error
from ...files import shipped
from ...kernel import privileges
from ...kernel.bpf import Descriptor
from ...systemd import own_unit

NAP = 0.5
_NOBODY = 65534


def start(module: str, orders: dict[str, Any], descriptors: Mapping[str, Descriptor], scope_of: str) -> int:
    """Returns its number. It forks once it runs, so it is not a child of this process, which may have threads."""
    fds = {role: each.fd for role, each in descriptors.items()}
    command = [*own_unit.scope_command(scope_of), *shipped.python(f"enforce.keeper.{module}")]
    with suppress(OSError, ValueError):
        answer = subprocess.run(
            [*command, json.dumps({**orders, "fds": fds})],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            pass_fds=tuple(fds.values()), start_new_session=True, cwd="/", env={}, check=False,
        ).stdout  # fmt: skip
        return int(answer)
    title = "keeper" if module == "daemon" else module
    raise Error(f"the {title} process did not start; allow this service to fork, and to use AF_NETLINK")


def begin() -> Any:
    """Leave the parent. Returns the orders that it gave."""
    if os.fork():
        os._exit(0)
    # Whoever started it may have blocked or ignored signals. A shutdown would then wait for it until its timeout.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return json.loads(sys.argv[1])


def drop_privileges(kept: int = 0) -> None:
    if os.geteuid() == 0:
        privileges.keep_capabilities_across_become()
        with suppress(PermissionError):  # A unit may withhold CAP_SETUID. The capabilities still go.
            privileges.become(_NOBODY, _NOBODY, [])
    kept &= privileges.capabilities()[1]
    privileges.set_capabilities(kept, kept, 0)
    privileges.hide_memory()


def say_ready() -> None:
    os.write(1, str(os.getpid()).encode())
    os.dup2(2, 1)  # The starter reads until the pipe closes.
