"""Asks the broker to make and find this user's filters."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice

from ...errors import Error
from ...kernel import bpf
from ..kernel_filter import KernelFilter
from . import wire

_PATIENCE, _PATIENCE_WHEN_BUSY = 120, 60  # Seconds.
_BATCH = 16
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


def _receive(channel: socket.socket) -> tuple[wire.Reply, Objects]:
    data, fds, flags, _ = socket.recv_fds(channel, wire.MAX_REPLY, wire.MAX_FDS)
    for fd in fds:
        os.set_inheritable(fd, False)
    if not data:
        raise ConnectionResetError(0, "it hung up")
    reply = wire.parse_reply(data)
    objects = list(map(bpf.Map, fds[: reply.maps])), list(map(bpf.Program, fds[reply.maps :]))
    if flags & socket.MSG_CTRUNC:
        raise Error("too many open files to take the broker's answer; raise the limit with `ulimit -n`")
    if reply.status == wire.REFUSED:
        raise Error(f"the broker refuses: {reply.text}")
    return reply, objects


def _open(request: wire.Request, sent: Sequence[int], stack: ExitStack) -> tuple[socket.socket, wire.Reply, Objects]:
    """The broker hangs up, without reading, on a user who has too many requests under way. So this asks again."""
    deadline, pause = time.monotonic() + _PATIENCE_WHEN_BUSY, 0.01
    while True:
        channel = stack.enter_context(_connect())
        try:
            socket.send_fds(channel, [request.packed()], sent)
            return (channel, *_receive(channel))
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
        channel.close()
        time.sleep(pause := min(2 * pause, 0.5))


def _answers(request: wire.Request, sent: Sequence[int] = ()) -> Generator[tuple[wire.Reply, Objects], None, None]:
    try:
        with ExitStack() as stack:
            channel, reply, objects = _open(request, sent, stack)
            yield reply, objects
            while reply.status != wire.DONE:
                reply, objects = _receive(channel)
                yield reply, objects
    except (OSError, ValueError) as error:
        fix = "try again, or ask an admin to look at `journalctl -u alfwrapper-broker`"
        raise Error(f"the broker did not answer ({getattr(error, 'strerror', None) or error}); {fix}") from None


def _ask(request: wire.Request, sent: Sequence[int] = ()) -> Objects:
    with closing(_answers(request, sent)) as answers:
        return next(answers)[1]


def _next_batch(name: str | None, seen: set[int]) -> list[KernelFilter]:
    with closing(_answers(wire.Request(wire.LIST))) as answers:
        filters = (KernelFilter(*objects) for reply, objects in answers if reply.status == wire.MORE)
        return list(
            islice((each for each in filters if each.id not in seen and name in (None, each.label.name)), _BATCH)
        )


def _ask_about_cgroup(
    operation: int, loaded: KernelFilter, cgroup: bpf.Descriptor, kinds: Sequence[str] = ()
) -> Objects:
    with socket.socket(socket.AF_UNIX) as witness:
        return _ask(wire.Request(operation, loaded.id, tuple(kinds)), [cgroup.fd, witness.fileno()])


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
        return KernelFilter(*_ask(request, [sock.fileno() for sock in on]))

    def table(self, pages: int) -> bpf.Map:
        return _ask(wire.Request(wire.TABLE, pages))[0][0]

    def program(self, loaded: KernelFilter, variant: str) -> bpf.Program:
        if variant != "tokens":
            raise Error("Knock= needs CAP_NET_ADMIN, which the broker does not lend; run this as root")
        return _ask(wire.Request(wire.TOKENS, loaded.id))[1][0]

    def attach_cgroup(
        self, loaded: KernelFilter, cgroup: bpf.Descriptor, guard: bool, more_kinds: Sequence[str] = ()
    ) -> KernelFilter:
        return KernelFilter(*_ask_about_cgroup(wire.GUARD if guard else wire.ATTACH, loaded, cgroup, more_kinds))

    def detach_cgroup(self, loaded: KernelFilter, cgroup: bpf.Descriptor) -> None:
        _ask_about_cgroup(wire.DETACH, loaded, cgroup)

    def again(self, loaded: KernelFilter) -> KernelFilter | None:
        return next((each for each in self.every(loaded.label.name) if each.id == loaded.id), None)

    def every(self, name: str | None = None, cgroup: str = "") -> Iterator[KernelFilter]:
        """A few at a time, since each holds a dozen descriptors. No request stays open while the caller works."""
        seen: set[int] = set()
        is_full = True
        while is_full:
            batch = _next_batch(name, seen)
            is_full = len(batch) == _BATCH
            seen.update(each.id for each in batch)
            while batch:
                yield batch.pop(0)
