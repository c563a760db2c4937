"""Asks the broker to make and find this user's filters."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence

from ..bpf.kernel_filter import KernelFilter
from ..errors import Error
from ..kernel import bpf
from . import wire

_PATIENCE = 120
Objects = tuple[list[bpf.Map], list[bpf.Program]]


def _connect() -> socket.socket:
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        # A blocking connect waits for room in the backlog, where one with a timeout fails at once.
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _PATIENCE.to_bytes(16, "little"))
        channel.connect(wire.PATH)
    except OSError:
        channel.close()
        raise
    channel.settimeout(_PATIENCE)
    return channel


def _ask(request: wire.Request, sent: Sequence[int] = ()) -> list[Objects]:
    answers = []
    try:
        with _connect() as channel:
            socket.send_fds(channel, [request.packed()], sent)
            while True:
                data, fds, _, _ = socket.recv_fds(channel, wire.MAX_REPLY, wire.MAX_FDS)
                for fd in fds:
                    os.set_inheritable(fd, False)
                reply = wire.parse_reply(data)
                if reply.status == wire.REFUSED:
                    raise Error(f"the broker refuses: {reply.text}")
                answers.append((list(map(bpf.Map, fds[: reply.maps])), list(map(bpf.Program, fds[reply.maps :]))))
                if reply.status == wire.DONE:
                    return answers
    except (OSError, ValueError) as error:
        fix = "try again, or ask an admin to look at `journalctl -u alfwrapper-broker`"
        raise Error(f"the broker did not answer ({getattr(error, 'strerror', None) or error}); {fix}") from None


def _ask_about_cgroup(operation: int, loaded: KernelFilter, cgroup: bpf.Descriptor) -> Objects:
    with socket.socket(socket.AF_UNIX) as witness:
        return _ask(wire.Request(operation, loaded.id), [cgroup.fd, witness.fileno()])[0]


def is_listening() -> bool:
    try:
        _connect().close()
    except OSError:
        return False
    return True


class Broker:
    def create(
        self, name: str, kinds: list[str], variants: list[str], on: Sequence[socket.socket], pages: int
    ) -> KernelFilter:
        if len(on) > wire.MAX_FDS:
            raise Error(f"the broker takes {wire.MAX_FDS} sockets per filter; split them over several")
        request = wire.Request(wire.CREATE if on else wire.CREATE_FOR_CGROUP, pages, tuple(kinds), name)
        return KernelFilter(*_ask(request, [sock.fileno() for sock in on])[0])

    def table(self, pages: int) -> bpf.Map:
        return _ask(wire.Request(wire.TABLE, pages))[0][0][0]

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program:
        if variant != "tokens":
            raise Error("Knock= needs CAP_NET_ADMIN, which the broker does not lend; run this as root")
        return _ask(wire.Request(wire.TOKENS, loaded.id))[0][1][0]

    def attach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor, guard: bool) -> KernelFilter:
        return KernelFilter(*_ask_about_cgroup(wire.GUARD if guard else wire.ATTACH, loaded, cgroup))

    def detach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor) -> None:
        _ask_about_cgroup(wire.DETACH, loaded, cgroup)

    def every(self, name: str | None = None) -> Iterator[KernelFilter]:
        filters = (KernelFilter(*objects) for objects in _ask(wire.Request(wire.LIST))[:-1])
        return (loaded for loaded in filters if name in (None, loaded.label.name))
