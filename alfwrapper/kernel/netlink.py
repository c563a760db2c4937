"""Netlink requests and their attributes."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator

ROUTE, SOCK_DIAG, NETFILTER = 0, 4, 12
_REQUEST, _ACK, _INTERRUPTED, _DUMP, _CREATE = 1, 4, 0x10, 0x300, 0x400
_ERROR, _DONE = 2, 3
HEADER = struct.Struct("=IHHII")


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", len(value) + 4, kind) + value + bytes(-len(value) % 4)


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(data):
        length, kind = struct.unpack_from("=HH", data, at)
        yield kind & 0x3FFF, data[at + 4 : at + length]
        at += max(4, (length + 3) & ~3)


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(each_attribute(data))


def request(protocol: int, kind: int, body: bytes, dump: bool = False, create: bool = False) -> list[bytes]:
    """The bodies of the replies. A dump that a change interrupted is taken again."""
    for _ in range(20):
        replies, whole = _exchange(protocol, kind, body, (_DUMP if dump else _ACK) | (_CREATE if create else 0))
        if whole:
            break
    return replies


def _exchange(protocol: int, kind: int, body: bytes, flags: int) -> tuple[list[bytes], bool]:
    replies: list[bytes] = []
    whole = True
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as channel:
        channel.send(HEADER.pack(HEADER.size + len(body), kind, _REQUEST | flags, 1, 0) + body)
        while True:
            data, at = channel.recv(1 << 16), 0
            while at < len(data):
                length, reply, marks, _, _ = HEADER.unpack_from(data, at)
                whole = whole and not marks & _INTERRUPTED
                if reply in (_ERROR, _DONE):
                    (code,) = struct.unpack_from("=i", data, at + HEADER.size)
                    if code < 0:
                        raise OSError(-code, os.strerror(-code))
                    return replies, whole
                replies.append(data[at + HEADER.size : at + length])
                at += (length + 3) & ~3
