"""Each way to filter a whole service, and hosts whose service has a cgroup of its own.

A socket belongs to the cgroup that its creator was in, so this process joins the cgroup while it creates the
service's sockets. The other end of each connection stays outside.
"""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable

from alfwrapper.addresses.prefixes import Prefix
from alfwrapper.control.apply import Caution
from alfwrapper.control.new_rules import set_rules
from alfwrapper.enforce.targets.base import Job, Name
from alfwrapper.enforce.targets.cgroup import Cgroup
from alfwrapper.kernel import bpf, cgroups
from alfwrapper.systemd.origin import Origin

from . import contenders, programs
from .bench import PORT, Bench, lab, tool
from .hosts import PATIENCE, Host
from .lists import Listing

MTU = 1280
Setup = Callable[[str], object]  # Takes the cgroup's path, and runs in the host's network namespace.


@contextmanager
def inside(cgroup: str) -> Iterator[None]:
    home = cgroups.path_of(os.getpid())
    cgroups.move(os.getpid(), cgroup)
    try:
        yield
    finally:
        cgroups.move(os.getpid(), home)


def unfiltered(cgroup: str) -> None:
    """The service still has a cgroup, with no program on it."""


def empty_programs(hooks: list[int], cgroup: str) -> None:
    """The floor: programs that let everything through without reading it."""
    for hook in hooks:
        kind = bpf.CGROUP_SKB if hook in (bpf.INGRESS, bpf.EGRESS) else bpf.CGROUP_SOCK_ADDR
        programs.constant(1, kind, hook).attach_to(cgroups.open_folder(cgroup), hook)


def alfwrapper(flags: list[tuple[str, str]], cgroup: str) -> None:
    """What `alfwrapper attach --cgroup` does."""
    origin = Origin(flags)
    set_rules(Job(origin.read(), origin), [Cgroup(cgroup, Name("bench"))], Caution.FORCED)


def alfwrapper_hardened(flags: list[tuple[str, str]], cgroup: str) -> None:
    with programs.as_the_broker():
        alfwrapper(flags, cgroup)


def trie(listing: Listing, cgroup: str) -> None:
    for hook, program in zip((bpf.INGRESS, bpf.EGRESS), programs.cgroup_tries(listing)):
        program.attach_to(cgroups.open_folder(cgroup), hook)


def nft_output(listing: Listing, cgroup: str, conntrack: bool) -> None:
    """It picks the service's packets by their port, which is cheaper than matching its cgroup."""
    chain = ["type filter hook output priority filter;"]
    if conntrack:
        chain.append("ct state established accept")
    chain += [f"tcp dport != {PORT} accept", "ip6 daddr @listed accept", "drop"]
    lines = ["table ip6 bench {", contenders.nft_set_text(listing), "chain service {", *chain, "}", "}\n"]
    tool("nft", "-f", "-", stdin="\n".join(lines))


class ServerHost(Host):
    """The service listens, and its clients are outside its cgroup."""

    def __init__(
        self, bench: Bench, name: str, setup: Setup, listen: Callable[[], socket.socket] | None = None
    ) -> None:
        def serve() -> socket.socket:
            tool("ip", "link", "set", "lo", "mtu", MTU)
            setup(cgroup := str(bench.lab.cgroup()))
            with inside(cgroup):
                return listen() if listen else contenders.open_socket(True)

        super().__init__(bench, name, serve)
        self._bench = bench

    def datagram_client(self) -> socket.socket:
        """It may send from any address, and gets the answers to all of them."""
        with self.namespace.entered():
            sock = self._bench.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))
        sock.bind(("::", 0))
        return sock

    def reaches(self, peer: Prefix, wait: float = PATIENCE) -> bool:
        if self.service.type == socket.SOCK_STREAM:
            return super().reaches(peer, wait)
        with self.namespace.entered():
            lab.tap(str(peer), udp=True)
        return bool(select.select([self.service], [], [], wait)[0] and self.service.recv(100))


class ClientHost(Host):
    """The service connects out. One listener outside its cgroup answers for every destination."""

    def __init__(self, bench: Bench, name: str, setup: Setup) -> None:
        self.cgroup = str(bench.lab.cgroup())

        def serve() -> socket.socket:
            tool("ip", "link", "set", "lo", "mtu", MTU)
            setup(self.cgroup)
            return contenders.open_socket(True)

        super().__init__(bench, name, serve)
        self._spare: list[socket.socket] = []
        bench.callback(self._close_spare)

    def _close_spare(self) -> None:
        for sock in self._spare:
            sock.close()

    def _socket(self) -> socket.socket:
        """Joining a cgroup takes milliseconds, so the service's sockets are created in batches."""
        if not self._spare:
            with self.namespace.entered(), inside(self.cgroup):
                self._spare = [socket.socket(socket.AF_INET6) for _ in range(32)]
        return self._spare.pop()

    def connect(self, peer: object, wait: float = PATIENCE) -> tuple[socket.socket, socket.socket]:
        """The service's end, and the destination's."""
        client = self._socket()
        try:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.bind(("::1", 0))
            client.settimeout(wait)
            client.connect((str(peer), PORT))
        except OSError:
            client.close()
            raise
        client.setblocking(True)
        return client, self.service.accept()[0]

    def reaches(self, peer: Prefix, wait: float = PATIENCE) -> bool:
        """alfwrapper refuses a destination with EPERM. The other contenders drop the SYN."""
        try:
            return super().reaches(peer, wait)
        except PermissionError:
            return False
