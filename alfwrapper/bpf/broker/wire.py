"""The broker's messages. A connection carries one request, and alfwrapper.formats(5) gives the layout."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ...addresses import values
from ...rules.table import BUILT_IN_KINDS, KINDS

PATH = "/run/alfwrapper-broker.sock"
VERSION = 1
CREATE, TABLE, TOKENS, LIST, CREATE_FOR_CGROUP, ATTACH, GUARD, DETACH = OPERATIONS = range(1, 9)
# These carry the cgroup's folder, and a socket from the client's network namespace.
ON_CGROUP = (ATTACH, GUARD, DETACH)
DONE, MORE, REFUSED = range(3)
KIND_BITS = {kind: rule.broker_bit for kind, rule in KINDS.items() if rule.broker_bit is not None}
MAX_FDS = 64
MAX_PAGES = 4096

_MAGIC = b"ALFB"
REQUEST = struct.Struct("<4sBBHI64s")
_REPLY = struct.Struct("<4sBBB")
MAX_REPLY = 1024


class Request(NamedTuple):
    operation: int
    number: int = 0  # The pages of a new table, or else a filter's id.
    kinds: tuple[str, ...] = ()
    name: str = ""

    def packed(self) -> bytes:
        bits = sum(1 << KIND_BITS[kind] for kind in self.kinds if kind not in BUILT_IN_KINDS)
        return REQUEST.pack(_MAGIC, VERSION, self.operation, bits, self.number, self.name.encode())


def parse_request(data: bytes) -> Request:
    """Raises ValueError for all but the one spelling of a valid request."""
    if data[:4] == _MAGIC and data[4:5] != bytes([VERSION]):
        raise ValueError(f"it speaks version {VERSION}; use the alfwrapper that the admin installed")
    if len(data) != REQUEST.size:
        raise ValueError("not a request")
    _, _, operation, bits, number, name = REQUEST.unpack(data)
    request = Request(operation, 0 if operation == LIST else number)
    if operation in (CREATE, CREATE_FOR_CGROUP, ATTACH):  # With ATTACH, they are the kinds that a filter is to gain.
        request = request._replace(kinds=tuple(kind for kind, bit in KIND_BITS.items() if bits >> bit & 1))
    if operation in (CREATE, CREATE_FOR_CGROUP):
        request = request._replace(name=values.name(name.rstrip(b"\0").decode("latin-1")))
    if operation not in OPERATIONS or request.packed() != data:
        raise ValueError("not a request")
    if operation in (CREATE, CREATE_FOR_CGROUP, TABLE) and not 0 < number <= MAX_PAGES:
        raise ValueError(f"a table has 1 to {MAX_PAGES} pages")
    return request


class Reply(NamedTuple):
    status: int
    maps: int = 0  # How many of its descriptors are maps. Programs follow them.
    text: str = ""

    def packed(self) -> bytes:
        return (_REPLY.pack(_MAGIC, VERSION, self.status, self.maps) + self.text.encode(errors="replace"))[:MAX_REPLY]


def parse_reply(data: bytes) -> Reply:
    if len(data) < _REPLY.size or data[:4] != _MAGIC:
        raise ValueError("it hung up")
    _, _, status, maps = _REPLY.unpack_from(data)
    return Reply(status, maps, data[_REPLY.size :].decode(errors="replace"))
