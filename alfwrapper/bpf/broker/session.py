"""Answers one request, in a process of its own."""

from __future__ import annotations

import fcntl
import os
import select
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...errors import Error
from ...kernel import bpf, cgroups, privileges, sockets
from .. import membership, stock
from ..compiler.cache import Cache
from ..kernel_filter import KernelFilter, owner_of, role_of
from ..loader import Loader, table_shape, variants_for
from . import wire

_PROGRAM_MEMORY = 128 << 10
_TIME_TO_ASK = 5


class Settings(NamedTuple):
    filters: int
    memory: int
    store: Cache
    locks: int  # A file whose byte at each uid is that user's lock.


@contextmanager
def _as_loader() -> Iterator[None]:
    """Without CAP_SYS_ADMIN the kernel hardens programs against speculation, and users write what ours read."""
    effective, permitted, inheritable = privileges.capabilities()
    privileges.set_capabilities((privileges.BPF | privileges.NET_ADMIN) & permitted, permitted, inheritable)
    try:
        yield
    finally:
        privileges.set_capabilities(effective, permitted, inheritable)


class Session:
    def __init__(self, channel: socket.socket, uid: int, settings: Settings) -> None:
        self._channel, self._uid, self._settings = channel, uid, settings
        self._loader = Loader(uid, settings.store, hardened=True)

    def serve(self) -> None:
        self._channel.settimeout(_TIME_TO_ASK)
        data, fds, flags, _ = socket.recv_fds(self._channel, wire.REQUEST.size + 1, wire.MAX_FDS)
        if not data:
            return
        self._channel.settimeout(None)  # A busy client may be slow to read. The session's own alarm still holds.
        try:
            request = wire.parse_request(data)
            if request.operation in wire.ON_CGROUP:
                if len(fds) != 2:
                    raise ValueError("this request takes a cgroup and a socket")
            elif flags & socket.MSG_CTRUNC or bool(fds) != (request.operation == wire.CREATE):
                raise ValueError(f"a new filter takes 1 to {wire.MAX_FDS} sockets, and other requests none")
            if self._uid == 0:
                raise ValueError("root loads its own filters; give the process CAP_BPF")
            self._answer(request, fds)
        except (ValueError, Error, OSError) as error:
            self._channel.send(wire.Reply(wire.REFUSED, text=str(error)).packed())

    def _send(self, status: int, maps: Sequence[bpf.Map] = (), programs: Sequence[bpf.Program] = ()) -> None:
        socket.send_fds(
            self._channel, [wire.Reply(status, len(maps)).packed()], [each.fd for each in (*maps, *programs)]
        )

    def _send_filter(self, status: int, loaded: KernelFilter) -> None:
        self._send(status, [*loaded.maps.values(), *loaded.records], list(loaded.programs.values()))

    def _answer(self, request: wire.Request, fds: list[int]) -> None:
        # A user's requests take turns, and that of a client who was killed must not overtake the next client's.
        fcntl.lockf(self._settings.locks, fcntl.LOCK_EX, 1, self._uid)  # Until this process ends.
        hangup = select.poll()
        hangup.register(self._channel, select.POLLHUP)
        if hangup.poll(0):
            return
        if request.operation == wire.LIST:
            fcntl.lockf(self._settings.locks, fcntl.LOCK_UN, 1, self._uid)  # The client may be slow to read.
            for loaded in self._loader.every():
                self._send_filter(wire.MORE, loaded)
            self._send(wire.DONE)
        elif request.operation == wire.TABLE:
            with self._within_quota(0, table_shape(request.number).memory):
                table = self._loader.table(request.number)
            self._send(wire.DONE, [table])
        elif request.operation == wire.TOKENS:
            loaded = self._own_filter(request.number)
            if "keys" not in loaded.label.kinds:
                raise ValueError("you have no such filter")
            with self._within_quota(0, _PROGRAM_MEMORY):
                program = self._loader.program(loaded, "tokens")
            self._send(wire.DONE, [], [program])
        elif request.operation in wire.ON_CGROUP:
            self._on_cgroup(request, bpf.Descriptor(fds[0]), socket.socket(fileno=fds[1]))
        else:
            self._create(request, [socket.socket(fileno=fd) for fd in fds])

    def _own_filter(self, number: int) -> KernelFilter:
        for loaded in self._loader.every():
            if loaded.id == number:
                loaded.require_known_format()
                return loaded
        raise ValueError("you have no such filter")

    def _on_cgroup(self, request: wire.Request, cgroup: bpf.Descriptor, witness: socket.socket) -> None:
        """The kernel asks for no right to a cgroup but a descriptor of it, so the owner is checked here."""
        if not cgroups.is_cgroup(cgroup.fd) or os.fstat(cgroup.fd).st_uid != self._uid:
            raise ValueError("that cgroup is not yours; use a user unit, or `systemd-run --user --scope`")
        if not privileges.has(privileges.NET_ADMIN):
            raise ValueError("it lacks CAP_NET_ADMIN; ask an admin to update and restart alfwrapper-broker.service")
        loaded = self._own_filter(request.number)
        if request.operation == wire.DETACH:
            self._loader.detach_cgroup(loaded, cgroup)
            self._send(wire.DONE)
            return
        kinds = stock.switches_for([*loaded.label.kinds, *request.kinds], bool(loaded.label.cookies))
        shapes = self._loader.shapes(kinds, ["cgroup"])
        memory = sum(shape.memory for role, shape in shapes.items() if role not in loaded)
        memory += len(stock.on_cgroup(kinds)) * _PROGRAM_MEMORY
        how = request.operation == wire.GUARD, request.kinds, sockets.namespace(witness), self._within_quota(0, memory)
        attached = self._loader.attach_cgroup(loaded, cgroup, *how)
        self._send_filter(wire.DONE, attached)

    def _create(self, request: wire.Request, on: list[socket.socket]) -> None:
        if not all(map(sockets.is_plain, on)):
            raise ValueError("only TCP and UDP sockets can be filtered")
        kinds, variants = list(request.kinds), variants_for(on) or ["cgroup"]
        shapes = [*self._loader.shapes(kinds, variants).values(), table_shape(request.number), membership.SHAPE]
        with self._within_quota(1, sum(shape.memory for shape in shapes) + len(variants) * _PROGRAM_MEMORY):
            loaded = self._loader.create(request.name, kinds, variants, on, request.number)
            if on:
                loaded.make_joinable()
        self._send_filter(wire.DONE, loaded)

    @contextmanager
    def _within_quota(self, filters: int, memory: int) -> Iterator[None]:
        """Use is counted in the kernel, so it outlasts the broker, and covers whatever a user keeps open."""
        for each in bpf.Map.every():
            if owner_of(each) == self._uid:
                filters += role_of(each) == "label"
                memory += each.shape.memory
        memory += _PROGRAM_MEMORY * sum(owner_of(program) == self._uid for program in bpf.Program.every())
        fix = "close a filtered socket and its connections, or ask an admin for more"
        if filters > self._settings.filters:
            raise ValueError(f"your quota is {self._settings.filters} filters; {fix}")
        if memory > self._settings.memory:
            raise ValueError(f"your quota is {self._settings.memory >> 20} MiB of kernel memory; {fix}")
        with _as_loader():
            yield
