"""Prepares what a keeper holds, and starts it."""

from __future__ import annotations

import errno
import json
import os
import socket
import subprocess
import time

from .. import shipped
from ..bpf import layouts
from ..bpf.kernel_filter import KernelFilter, now
from ..bpf.loader import Backend
from ..errors import Error
from ..kernel import bpf, sockets
from ..kernel.sockets import Endpoint
from ..parsing.ports import Ports
from ..process import listening
from ..state import files, metadata
from ..systemd import own_unit
from . import daemon, record, spent


def _journal() -> bpf.Descriptor:
    return bpf.Descriptor(files.open_private(files.lasting_folder(), spent.NAME))


def prime(loaded: KernelFilter) -> None:
    """Fill what must be right before the first packet."""
    if "links" in loaded:
        daemon.copy_links(loaded["links"])
    if "clock" in loaded:
        journal = _journal()
        loaded["clock"].put(layouts.FIRST, bytes(layouts.Clock(started_ns=now(), tai_ahead_ms=daemon.tai_ahead_ms())))
        for token in spent.update(journal.fd):
            loaded["seen"].put(bytes(layouts.Spent.from_buffer_copy(token).tag), bytes(loaded["seen"].shape.value_size))


def _token_socket(where: Endpoint, served: list[Endpoint], program: bpf.Program) -> socket.socket:
    sock = listening.create(where, served)
    sock.setsockopt(socket.SOL_SOCKET, sockets.SO_ATTACH_BPF, program.fd)
    sockets.lock(sock)
    # After a restart, the last keeper holds the port until it next wakes.
    deadline = time.monotonic() + 6 * daemon.NAP
    while True:
        try:
            listening.bind_address(sock, where)
            return sock
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                fix = "free it, or filter that socket with the same rules"
                raise Error(f"signed knocks also arrive on {where}: {error.strerror}; {fix}") from None
        time.sleep(0.02)


def _overlap(one: Endpoint, other: Endpoint) -> bool:
    return one.port == other.port and (one.host == other.host or not any(one.packed) or not any(other.packed))


class KeeperStarter:
    """Everything that can fail for a reason of the user's happens in the constructor."""

    def __init__(
        self,
        backend: Backend,
        loaded: KernelFilter,
        served: list[Endpoint],
        unit: str,
        cgroup: str,
        ports: Ports | None,
    ) -> None:
        """`served` are the addresses of the filter's sockets, and `unit` is the one that its rules come from.

        With `cgroup`, the keeper lives as long as that does, and hears tokens for the TCP listeners in it:
        those on `ports`, or else on the served ones.
        """
        self._loaded, self._unit = loaded, unit
        ports = ports or Ports.of(range(each.port, each.port + 1) for each in served if each.tcp)
        self._cgroup = {"path": cgroup, "id": os.stat(cgroup).st_ino, "ports": ports.spans} if cgroup else None
        self._protocols = sorted({socket.IPPROTO_TCP if each.tcp else socket.IPPROTO_UDP for each in served})
        self._descriptors: dict[str, bpf.Descriptor] = {
            role: loaded[role] for role in ("links", "clock", "spent", "keeper") if role in loaded
        }
        if "sequence" in loaded.label.kinds:
            self._descriptors["watcher"] = backend.program(loaded, "sequence").watch_lookups()
        if "keys" in loaded.label.kinds:
            self._descriptors["journal"] = _journal()
            udp = [each for each in served if not each.tcp]
            known = metadata.read(loaded)
            served = [each for each in served if known.section(each.slot).has_keys or len(known.sections) == 1]
            wanted = [each._replace(tcp=False) for each in dict.fromkeys(served) if each.tcp]
            wanted = [each for each in wanted if not any(_overlap(each, other) for other in udp)]
            if wanted or cgroup:
                program = backend.program(loaded, "tokens")
                if cgroup:
                    self._descriptors["tokens"] = program
                for where in wanted:
                    self._descriptors[f"socket {where}"] = bpf.Descriptor(
                        _token_socket(where, wanted, program).detach()
                    )

    def start(self) -> None:
        """Through a second fork, so that the keeper is nobody's child."""
        reader, ready = os.pipe()
        fds = {role: each.fd for role, each in self._descriptors.items()}
        orders = {
            "fds": fds,
            "ready": ready,
            "cookies": self._loaded.label.cookies,
            "protocols": self._protocols,
            "cgroup": self._cgroup,
        }
        if not (between := os.fork()):
            try:
                subprocess.Popen(
                    [*own_unit.scope_command(self._unit), *shipped.python("keeper.daemon"), json.dumps(orders)],
                    stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                    pass_fds=(ready, *fds.values()), start_new_session=True, cwd="/", env={},
                )  # fmt: skip
            finally:
                os._exit(0)
        os.close(ready)
        os.waitpid(between, 0)
        with open(reader, "rb") as answer:
            pid = answer.read()
        self._descriptors.clear()
        if not pid:
            raise Error("the keeper process did not start; allow this service to fork, and to use AF_NETLINK")
        record.write(self._loaded, int(pid))
