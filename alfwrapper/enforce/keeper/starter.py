"""Prepares what a keeper holds, and starts it."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import suppress

from ...addresses.ports import Ports
from ...bpf import layouts
from ...bpf.kernel_filter import KernelFilter, now
from ...bpf.loader import Backend, hearing_marks
from ...errors import Error, warn
from ...files import storage
from ...kernel import bpf, clock, listening, privileges
from ...kernel.sockets import Endpoint
from ..metadata import Metadata
from . import interfaces, lifetime, process, record, rejecting, spent, token_ports


def _open_journal() -> bpf.Descriptor | None:
    """Without it the service must start all the same, since it may be the only way into this machine."""
    with suppress(Error):
        return bpf.Descriptor(storage.open_private(storage.state_path(spent.NAME, writing=True)))
    return None


def _recall_spent_tokens(loaded: KernelFilter) -> None:
    trouble = record.UNWRITTEN
    with suppress(OSError):
        if descriptor := _open_journal():
            journal = spent.Journal(descriptor.fd)
            for token in journal.read():
                tag = bytes(layouts.Spent.from_buffer_copy(token).tag)
                loaded["seen"].put(tag, bytes(loaded["seen"].shape.value_size))
            trouble = journal.save() | (record.DAMAGED if journal.was_damaged else 0)
    record.Record.read(loaded["keeper"])._replace(trouble=trouble).write(loaded["keeper"])
    for problem in record.describe(trouble):
        warn(problem)


def prime(loaded: KernelFilter) -> None:
    """Fill what must be right before the first packet that needs it."""
    if "links" in loaded:
        interfaces.copy_all(loaded.maps)
    if "clock" in loaded and not loaded.first("clock", layouts.Clock).started_ns:
        loaded["clock"].put(layouts.FIRST, bytes(layouts.Clock(started_ns=now(), tai_ahead_ms=clock.tai_ahead_ms())))
        _recall_spent_tokens(loaded)


def _token_socket(where: Endpoint, served: list[Endpoint], program: bpf.Program) -> socket.socket:
    try:  # After a restart, the last keeper holds the port until it next wakes.
        return listening.when_free(lambda: token_ports.open_socket(where, served, program.fd), 10 * process.NAP)
    except OSError as error:
        fix = "free it, or filter that socket with the same rules"
        raise Error(f"signed knocks also arrive on {where}: {error.strerror or error}; {fix}") from None


def _overlap(one: Endpoint, other: Endpoint) -> bool:
    return one.port == other.port and (one.host == other.host or not any(one.packed) or not any(other.packed))


class Starter:
    """Everything that can fail for a reason of the user's happens in the constructor."""

    def __init__(
        self,
        backend: Backend,
        loaded: KernelFilter,
        known: Metadata,
        served: Sequence[Endpoint],
        on: Sequence[socket.socket],
        cgroup: str,
        ports: Ports | None,
    ) -> None:
        """`served` are the addresses of the filter's sockets, and `on` the sockets, if this process has them.
        `known` are the rules that it is to serve.

        With `cgroup`, the keeper lives as long as that does, and hears tokens for the TCP listeners in it:
        those on `ports`, or else on the served ones.
        """
        prime(loaded)
        self._loaded, self._unit = loaded, known.unit if known.origin.is_kept else known.origin.unit
        slots = [each.slot for each in served]
        self._orders, self._descriptors = lifetime.orders(cgroup, slots, loaded.label.cookies, on)
        self._share(*interfaces.ROLES, "clock", "spent", "keeper", "sockets", "rejections")
        if loaded.is_machine:
            self._share("bridges", "tunnels", "openings", "open_slots")
        if "sequence" in loaded.label.kinds:
            self._descriptors["watcher"] = backend.program(loaded, "sequence").watch_lookups()
        if "rejections" in loaded:
            self._descriptors.update(rejecting.open_sockets())
        if "keys" in loaded.label.kinds:
            self._prepare_tokens(backend, known, served, ports)

    def _share(self, *roles: str) -> None:
        self._descriptors.update({role: self._loaded[role] for role in roles if role in self._loaded})

    def _prepare_tokens(
        self, backend: Backend, known: Metadata, served: Sequence[Endpoint], ports: Ports | None
    ) -> None:
        if journal := _open_journal():
            self._descriptors["journal"] = journal
        udp = [each for each in served if not each.tcp]
        served = [each for each in served if known.section(each.slot).has_keys or len(known.sections) == 1]
        wanted = [each._replace(tcp=False) for each in dict.fromkeys(served) if each.tcp]
        wanted = [each for each in wanted if not any(_overlap(each, other) for other in udp)]
        ports = ports or Ports.of(range(each.port, each.port + 1) for each in wanted)
        if ports.spans:
            self._orders["token_ports"] = ports.spans
            self._share("held", "wanted")
            if self._loaded.owner == 0 and privileges.has(privileges.SYS_ADMIN):
                self._descriptors["hearing"] = hearing_marks()
            self._descriptors["tokens"] = program = backend.program(self._loaded, "tokens")
            for where in wanted:
                self._descriptors[f"socket {where}"] = bpf.Descriptor(_token_socket(where, wanted, program).detach())

    def start(self) -> None:
        try:
            process.start("daemon", self._orders, self._descriptors, self._unit)
        finally:
            self._descriptors.clear()
