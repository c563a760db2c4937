"""The other network namespaces that packets can get to through this one, and their addresses."""

from __future__ import annotations

import glob
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from . import links, netlink, processes
from .bpf import Descriptor

_GET_ADDRESS, _GET_NAMESPACE_ID = 22, 90
_ADDRESS, _LOCAL, _NAMESPACE_ID, _NAMESPACE_FD = 1, 2, 1, 3
_ADDRESS_HEAD = struct.Struct("=BxxBI")
_FORWARDING = {socket.AF_INET: "ipv4/ip_forward", socket.AF_INET6: "ipv6/conf/all/forwarding"}


def others() -> list[str]:
    """A path for each one that has a process."""
    paths = {}
    for path in glob.glob("/proc/[0-9]*/ns/net"):
        with suppress(OSError):
            paths[os.stat(path).st_ino] = path
    paths.pop(os.stat("/proc/thread-self/ns/net").st_ino, None)
    return list(paths.values())


def global_addresses() -> Iterator[tuple[int, int, str]]:
    """Each one's interface, family and text."""
    for reply in netlink.request(netlink.ROUTE, _GET_ADDRESS, bytes(_ADDRESS_HEAD.size), dump=True):
        family, scope, ifindex = _ADDRESS_HEAD.unpack_from(reply)
        found = netlink.attributes(reply[_ADDRESS_HEAD.size :])
        if family in _FORWARDING and not scope:
            yield ifindex, family, socket.inet_ntop(family, found.get(_LOCAL) or found[_ADDRESS])


class Ways:
    """From this network namespace, as it is now."""

    def __init__(self) -> None:
        self._home = Descriptor(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        self._forwarded = set()
        for family, setting in _FORWARDING.items():
            with suppress(FileNotFoundError), open(f"/proc/sys/net/{setting}") as file:
                self._forwarded.update([family] if int(file.read()) else [])
        ours = links.every()
        outer = {each.master for each in ours if each.master and each.kind not in ("veth", "tun")}
        self._bridged = {each.ifindex for each in ours if each.master in outer}

    def addresses_in(self, path: str) -> list[str]:
        """Those that this namespace routes to, or that are on one of its links to other machines."""
        with processes.network_at(path):
            theirs = links.every()  # This makes the kernel give our namespace a number there.
            question = bytes(4) + netlink.attribute(_NAMESPACE_FD, struct.pack("=i", self._home.fd))
            ours = netlink.attributes(netlink.request(netlink.ROUTE, _GET_NAMESPACE_ID, question)[0][4:])[_NAMESPACE_ID]
            addresses = list(global_addresses())
        is_on_link = {
            each.ifindex: each.kind != "veth" or each.parent in self._bridged
            for each in theirs
            if each.parent_namespace == ours
        }
        return [
            text
            for ifindex, family, text in addresses
            if ifindex in is_on_link and (is_on_link[ifindex] or family in self._forwarded)
        ]
