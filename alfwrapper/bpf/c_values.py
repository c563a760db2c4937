"""The text of --set as a C value."""

from __future__ import annotations

import socket
import struct
from typing import Any, Callable

from ..errors import warn
from ..parsing import prefixes, values
from ..parsing.prefixes import Prefix


def _prefix(text: str, version: int) -> Prefix:
    prefix, masked = prefixes.parse_prefix(text)
    if prefix.version != version:
        raise ValueError(f"this map takes IPv{version}")
    if masked:
        warn(f"{text} has host bits set, and is read as {prefix}")
    return prefix


def _host_order(prefix: Prefix) -> bytes:
    if prefix.version == 4:
        return struct.pack("=I", prefix.network)
    return struct.pack("=QQ", *divmod(prefix.network, 1 << 64))


def _address(text: str, version: int) -> bytes:
    prefixes.parse_address(text)
    return _host_order(_prefix(text, version))


def _subnet(text: str, version: int) -> bytes:
    prefix = _prefix(text, version)
    return _host_order(prefix) + bytes([prefix.length])


def _trie_key(text: str, version: int) -> bytes:
    prefix = _prefix(text, version)
    return struct.pack("=I", prefix.length) + prefix.packed


def _interface(text: str) -> bytes:
    try:
        return struct.pack("=I", socket.if_nametoindex(text))
    except OSError:
        raise ValueError(
            f"there is no interface {text}; see `ip link`, or use --interface, which waits for it"
        ) from None


def _integer(text: str, size: int, signed: bool) -> bytes:
    try:
        return int(text, 16 if "x" in text.lower() else 10).to_bytes(size, "little", signed=signed)
    except (ValueError, OverflowError):
        raise ValueError(f"{text} is not {'a signed' if signed else 'an unsigned'} {size * 8}-bit integer") from None


STRUCTS: dict[str, Callable[[str], bytes]] = {
    "address4": lambda text: _address(text, 4),
    "address6": lambda text: _address(text, 6),
    "subnet4": lambda text: _subnet(text, 4),
    "subnet6": lambda text: _subnet(text, 6),
    "prefix4": lambda text: _trie_key(text, 4),
    "prefix6": lambda text: _trie_key(text, 6),
    "interface": _interface,
    "portnumber": lambda text: struct.pack("=H", values.port(text)),
    "index": lambda text: _integer(text, 4, False),
}
_INTEGER_WORDS = {"unsigned", "signed", "char", "short", "int", "long", "__int128", "_Bool"}


def type_name(described: Any) -> str:
    return str(described if isinstance(described, str) else described[0])


def encode(text: str, described: Any, size: int) -> bytes:
    name = type_name(described)
    if isinstance(described, str) and name and _INTEGER_WORDS.issuperset(name.split()):
        return _integer(text, size, "unsigned" not in name and name != "_Bool")
    if name not in STRUCTS:
        raise ValueError(f"the type `{name}` cannot be parsed; use an integer, or a struct named {', '.join(STRUCTS)}")
    value = STRUCTS[name](text)
    if len(value) != size:
        raise ValueError(f"struct {name} has {size} bytes, not {len(value)}; declare it __attribute__((packed))")
    return value
