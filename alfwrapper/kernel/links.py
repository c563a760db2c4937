"""Network interfaces, and the XDP programs on them."""

from __future__ import annotations

import errno
import socket
import struct
from collections.abc import Collection
from typing import NamedTuple

from . import netlink

ETHERNET = 1
XDP_MODES = {"native": 4, "generic": 2}
_GET_LINK, _SET_LINK, _GET_ROUTE = 18, 19, 26
_PROPERTIES, _ALTERNATIVE_NAME = 52, 53
_NAME, _XDP, _NESTED, _DESTINATION, _OUTPUT = 3, 43, 0x8000, 1, 4
_PARENT, _MASTER, _PARENT_NAMESPACE = 5, 10, 37
_INFO, _KIND = 18, 1
_XDP_FD, _XDP_FLAGS, _XDP_EXPECTED_FD = 1, 3, 8
_XDP_IDS = {5: "native", 6: "generic", 7: "offloaded"}
_IF_NONE, _REPLACE = 1, 16
_LOCAL_ROUTE = b"\2"
_LINK = struct.Struct("=BxHiII")


class Link(NamedTuple):
    ifindex: int
    name: str
    type: int
    xdp: dict[int, str]  # The mode of each attached program, by its id.
    master: int
    parent: int  # Its peer or its parent, by the index in that one's own network namespace.
    parent_namespace: bytes | None  # The number that this namespace has for that one, if it is another.
    alternative_names: tuple[str, ...]
    kind: str  # Such as bridge or tun. A physical interface has none.

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.alternative_names)

    @property
    def leads_elsewhere(self) -> bool:
        return self.parent_namespace is not None


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="surrogateescape")


def _link(reply: bytes) -> Link:
    _, kind, ifindex, _, _ = _LINK.unpack_from(reply)
    found = netlink.attributes(reply[_LINK.size :])
    xdp = netlink.attributes(found.get(_XDP, b""))
    programs = {int.from_bytes(xdp[key], "little"): mode for key, mode in _XDP_IDS.items() if key in xdp}
    master, parent = (int.from_bytes(found.get(key, b""), "little") for key in (_MASTER, _PARENT))
    properties = netlink.each_attribute(found.get(_PROPERTIES, b""))
    others = tuple(_text(value) for key, value in properties if key == _ALTERNATIVE_NAME)
    driver = _text(netlink.attributes(found.get(_INFO, b"")).get(_KIND, b""))
    name = _text(found[_NAME])
    return Link(ifindex, name, kind, programs, master, parent, found.get(_PARENT_NAMESPACE), others, driver)


def every() -> list[Link]:
    return list(map(_link, netlink.request(netlink.ROUTE, _GET_LINK, bytes(_LINK.size), dump=True)))


def _one(ifindex: int, selector: bytes = b"") -> Link | None:
    try:
        return _link(netlink.request(netlink.ROUTE, _GET_LINK, _LINK.pack(0, 0, ifindex, 0, 0) + selector)[0])
    except OSError as error:
        if error.errno not in (errno.ENODEV, errno.ERANGE):  # The second is for a name that is too long.
            raise
        return None


def by_index(ifindex: int) -> Link | None:
    return _one(ifindex)


def by_name(name: str) -> Link | None:
    """By its name, or by an alternative one."""
    return _one(0, netlink.attribute(_ALTERNATIVE_NAME, name.encode(errors="surrogateescape") + b"\0"))


def spelled_as_in(name: str, names: Collection[str]) -> str:
    """The one of `names` that stands for the same interface as `name`, or else `name`."""
    link = by_name(name) if name and names and name not in names else None
    return next((each for each in link.names if each in names), name) if link else name


def changes() -> socket.socket:
    """A socket that becomes readable when an interface comes, goes or is renamed."""
    channel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, netlink.ROUTE)
    channel.bind((0, 1))
    return channel


def drain(channel: socket.socket) -> set[int] | None:
    """The indexes of the interfaces that have changed, or None if the socket overran and news was lost."""
    changed, is_complete = set(), True
    while True:
        try:
            changed.add(_LINK.unpack_from(channel.recv(netlink.HEADER.size + _LINK.size), netlink.HEADER.size)[2])
        except BlockingIOError:
            return changed if is_complete else None
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            is_complete = False


def above(link: Link) -> set[str]:
    """The names of a link, and of the bridges, bonds and VLANs that receive through it."""
    known, found = every(), {link.ifindex: link}
    for _ in range(8):
        masters = {each.master for each in found.values()}
        children = {each.ifindex for each in known if each.parent in found and not each.leads_elsewhere}
        found.update({each.ifindex: each for each in known if each.ifindex in masters or each.ifindex in children})
    return {each.name for each in found.values()}


def _route(packed: bytes) -> bytes:
    """Empty if there is none to the address."""
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    body = struct.pack("=BB10x", family, len(packed) * 8) + netlink.attribute(_DESTINATION, packed)
    try:
        return netlink.request(netlink.ROUTE, _GET_ROUTE, body)[0]
    except OSError:
        return b""


def towards(packed: bytes) -> str | None:
    """The interface that the routing table picks for an address."""
    try:
        return socket.if_indextoname(int.from_bytes(netlink.attributes(_route(packed)[12:])[_OUTPUT], "little"))
    except (OSError, KeyError):
        return None


def is_local(packed: bytes) -> bool:
    """Whether an address is one of this network namespace's own."""
    return _route(packed)[7:8] == _LOCAL_ROUTE


def _set_xdp(ifindex: int, settings: dict[int, int]) -> None:
    nested = b"".join(netlink.attribute(key, struct.pack("=i", value)) for key, value in settings.items())
    body = _LINK.pack(0, 0, ifindex, 0, 0) + netlink.attribute(_XDP | _NESTED, nested)
    netlink.request(netlink.ROUTE, _SET_LINK, body)


def attach_xdp(ifindex: int, program: int, mode: str) -> None:
    """Fails when the interface has a program."""
    _set_xdp(ifindex, {_XDP_FD: program, _XDP_FLAGS: XDP_MODES[mode] | _IF_NONE})


def detach_xdp(ifindex: int, program: int, mode: str) -> None:
    """Fails when the attached program is another."""
    _set_xdp(ifindex, {_XDP_FD: -1, _XDP_FLAGS: XDP_MODES[mode] | _REPLACE, _XDP_EXPECTED_FD: program})
