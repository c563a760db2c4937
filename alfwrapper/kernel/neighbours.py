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

_GET_LINK, _GET_ADDRESS, _GET_NAMESPACE_ID = 18, 22, 90
_PARENT, _LINK_INFO, _PARENT_NAMESPACE, _KIND = 5, 18, 37, 1
_ADDRESS, _LOCAL, _NAMESPACE_ID, _NAMESPACE_FD = 1, 2, 1, 3
_LINK_HEAD, _ADDRESS_HEAD = struct.Struct("=4xi8x"), struct.Struct("=BxxBI")
_FORWARDING = {socket.AF_INET: "ipv4/ip_forward", socket.AF_INET6: "ipv6/conf/all/forwarding"}


def others() -> list[str]:
    """A path for each one that has a process."""
    paths = {}
    for path in glob.glob("/proc/[0-9]*/ns/net"):
        with suppress(OSError):
            paths[os.stat(path).st_ino] = path
    paths.pop(os.stat("/proc/thread-self/ns/net").st_ino, None)
    return list(paths.values())


def _links() -> Iterator[tuple[int, bytes, dict[int, bytes]]]:
    """Each one's index, kind and attributes."""
    for reply in netlink.request(netlink.ROUTE, _GET_LINK, bytes(_LINK_HEAD.size), dump=True):
        found = netlink.attributes(reply[_LINK_HEAD.size :])
        kind = netlink.attributes(found.get(_LINK_INFO, b"")).get(_KIND, b"").rstrip(b"\0")
        yield _LINK_HEAD.unpack_from(reply)[0], kind, found


def _global_addresses() -> Iterator[tuple[int, int, str]]:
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
        masters, kinds = {each.ifindex: each.master for each in links.every()}, {i: kind for i, kind, _ in _links()}
        outer = {
            master for ifindex, master in masters.items() if master and kinds.get(ifindex) not in (b"veth", b"tun")
        }
        self._bridged = {ifindex for ifindex, master in masters.items() if master in outer}

    def addresses_in(self, path: str) -> list[str]:
        """Those that this namespace routes to, or that are on one of its links to other machines."""
        with processes.network_at(path):
            theirs = list(_links())  # This makes the kernel give our namespace a number there.
            question = bytes(4) + netlink.attribute(_NAMESPACE_FD, struct.pack("=i", self._home.fd))
            ours = netlink.attributes(netlink.request(netlink.ROUTE, _GET_NAMESPACE_ID, question)[0][4:])[_NAMESPACE_ID]
            addresses = list(_global_addresses())
        is_on_link = {
            ifindex: kind != b"veth" or int.from_bytes(found.get(_PARENT, b""), "little") in self._bridged
            for ifindex, kind, found in theirs
            if found.get(_PARENT_NAMESPACE) == ours
        }
        return [
            text
            for ifindex, family, text in addresses
            if ifindex in is_on_link and (is_on_link[ifindex] or family in self._forwarded)
        ]
