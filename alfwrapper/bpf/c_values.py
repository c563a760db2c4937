"""Keys and values of a filter's own maps, to and from text, by their C types.

BCC describes a scalar by its name, and a struct as [name, fields, kind]. A field is [name, type], followed by
[length] for an array or by a width for a bit field. In a "struct_packed", the padding is listed as fields too.
"""

from __future__ import annotations

import shlex
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from ..addresses import prefixes, values
from ..addresses.prefixes import BITS, Prefix
from ..errors import warn
from . import layouts

_INTEGER_SIZES = {"_Bool": 1, "char": 1, "short": 2, "int": 4, "long": 8, "__int128": 16}
InterfaceIndex = Callable[[str], int]


class Codec(NamedTuple):
    name: str
    size: int
    parse: Callable[[str], bytes]  # Raises ValueError.
    show: Callable[[bytes], str]
    is_integer: bool = False


def _integer(name: str, size: int, signed: bool) -> Codec:
    def parse(text: str) -> bytes:
        try:
            return int(text, 16 if "x" in text.lower() else 10).to_bytes(size, "little", signed=signed)
        except (ValueError, OverflowError):
            raise ValueError(
                f"{text} is not {'a signed' if signed else 'an unsigned'} {size * 8}-bit integer"
            ) from None

    return Codec(name, size, parse, lambda data: str(int.from_bytes(data, "little", signed=signed)), True)


def _bytes(name: str, size: int) -> Codec:
    def parse(text: str) -> bytes:
        with suppress(ValueError):
            if len(data := bytes.fromhex(text.lower().removeprefix("0x").replace(":", ""))) == size:
                return data
        raise ValueError(f"{name} takes {size} bytes; write them as {2 * size} hexadecimal digits")

    return Codec(name, size, parse, bytes.hex)


def _text(size: int) -> Codec:
    def is_hex(text: str) -> bool:
        return text.startswith("0x") and len(text) == 2 + 2 * size

    def parse(text: str) -> bytes:
        if is_hex(text):
            return _bytes(f"char[{size}]", size).parse(text)
        if len(data := text.encode(errors="surrogateescape")) > size:
            raise ValueError(f"the text has {len(data)} bytes, and char[{size}] holds {size}; shorten it")
        return data.ljust(size, b"\0")

    def show(data: bytes) -> str:
        text = data.rstrip(b"\0").decode(errors="surrogateescape")
        return text if text and text.isprintable() else f"0x{data.hex()}"

    return Codec(f"char[{size}]", size, parse, show)


def _prefix(text: str, version: int) -> Prefix:
    prefix, masked = prefixes.parse_prefix(text)
    if prefix.version != version:
        raise ValueError(f"this map takes IPv{version}")
    if masked:
        warn(f"{text} has host bits set, and is read as {prefix}")
    return prefix


def _host_order(packed: bytes) -> bytes:
    """Also the other way round. An IPv6 address is two 64-bit numbers, the high one first."""
    return packed[:8][::-1] + packed[8:][::-1]


def _shown_prefix(packed: bytes, length: int) -> str:
    address = socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
    return address if length == 8 * len(packed) else f"{address}/{length}"


def _address_codecs(version: int) -> Iterator[Codec]:
    size = BITS[version] // 8

    def address(text: str) -> bytes:
        prefixes.parse_address(text)
        return _host_order(_prefix(text, version).packed)

    def subnet(text: str) -> bytes:
        prefix = _prefix(text, version)
        return _host_order(prefix.packed) + bytes([prefix.length])

    def trie_key(text: str) -> bytes:
        prefix = _prefix(text, version)
        return struct.pack("=I", prefix.length) + prefix.packed

    yield Codec(f"address{version}", size, address, lambda data: _shown_prefix(_host_order(data), 8 * size))
    yield Codec(f"subnet{version}", size + 1, subnet, lambda data: _shown_prefix(_host_order(data[:-1]), data[-1]))
    yield Codec(
        f"prefix{version}", size + 4, trie_key, lambda data: _shown_prefix(data[4:], int.from_bytes(data[:4], "little"))
    )


def _parse_alf_address(text: str) -> bytes:
    address = prefixes.parse_address(text)
    return bytes(layouts.Address(version=address.version, half=layouts.halves(address)))


def _show_alf_address(data: bytes) -> str:
    return _shown_prefix(data[8:12], 32) if data[0] == 4 else _shown_prefix(data[8:], 128)


def _interface(index_of: InterfaceIndex) -> Codec:
    def parse(text: str) -> bytes:
        try:
            return struct.pack("=I", index_of(text))
        except OSError:
            if text.startswith("#"):
                return _integer("", 4, False).parse(text[1:])
            fix = "see `ip link`, or use --interface, which waits for it"
            raise ValueError(f"there is no interface {text}; {fix}") from None

    def show(data: bytes) -> str:
        index = int.from_bytes(data, "little")
        with suppress(OSError):
            return socket.if_indextoname(index)
        return f"#{index}"

    return Codec("interface", 4, parse, show)


def _known_structs(index_of: InterfaceIndex) -> dict[str, Codec]:
    port = _integer("portnumber", 2, False)._replace(parse=lambda text: struct.pack("=H", values.port(text)))
    alf_address = Codec("alf_address", 24, _parse_alf_address, _show_alf_address)
    known = (*_address_codecs(4), *_address_codecs(6), alf_address, _interface(index_of), port)
    return {each.name: each._replace(name=f"struct {each.name}") for each in (*known, _integer("index", 4, False))}


def _array(element: Codec, length: int) -> Codec:
    name = f"{element.name}[{length}]"
    if element.name == "char":
        return _text(length)
    if element.size == 1:
        return _bytes(name, length)

    def parse(text: str) -> bytes:
        if len(words := shlex.split(text)) != length:
            raise ValueError(f"{name} takes {length} values, separated by spaces")
        return b"".join(map(element.parse, words))

    def show(data: bytes) -> str:
        return shlex.join(element.show(data[at : at + element.size]) for at in range(0, len(data), element.size))

    return Codec(name, element.size * length, parse, show)


def _struct(name: str, size: int, fields: dict[str, tuple[int, Codec]]) -> Codec:
    """`fields` has the offset and type of each field that is not padding."""

    def parse(text: str) -> bytes:
        data = bytearray(size)
        words = [f"{next(iter(fields))}={text}"] if len(fields) == 1 else shlex.split(text)
        for field, equals, value in (word.partition("=") for word in words or [""]):
            if not equals or field not in fields:
                raise ValueError(f"write {name} as {' '.join(f'{each}=VALUE' for each in fields)}")
            at, member = fields[field]
            data[at : at + member.size] = member.parse(value)
        return bytes(data)

    def show(data: bytes) -> str:
        shown = {field: member.show(data[at : at + member.size]) for field, (at, member) in fields.items()}
        if len(shown) == 1:
            return shown.popitem()[1]
        return " ".join(f"{field}={shlex.quote(value)}" for field, value in shown.items())

    return Codec(name, size, parse, show)


def _described(described: Any, known: dict[str, Codec]) -> Codec | None:
    """None if the description does not give the layout, as with bit fields."""
    if isinstance(described, str):
        sizes = [_INTEGER_SIZES[word] for word in described.split() if word in _INTEGER_SIZES]
        return _integer(described, sizes[0], "unsigned" not in described and described != "_Bool") if sizes else None
    name, members, kind = described
    size = 0
    fields: dict[str, tuple[int, Codec]] = {}
    for field, member_type, *lengths in members:
        if isinstance(member_type, list) and lengths in (["union"], ["struct"], ["struct_packed"]):
            member_type, lengths = [field, member_type, lengths[0]], []  # An anonymous member.
        if (member := _described(member_type, known)) is None or (lengths and not isinstance(lengths[0], list)):
            return None
        member = _array(member, lengths[0][0]) if lengths else member
        if not field.startswith("__pad_"):
            fields[field or f"anonymous{len(fields)}"] = (size, member)
        size = max(size, member.size) if kind == "union" else size + member.size
    if name in known and known[name].size == size:
        return known[name]
    if kind == "union":
        return _bytes(f"union {name}".strip(), size)
    return _struct(f"struct {name}".strip(), size, fields) if kind == "struct_packed" else None


def type_name(described: Any) -> str:
    return str(described if isinstance(described, str) else described[0])


def is_set(key_type: Any, value_type: Any) -> bool:
    """Whether a map is looked up by its members, and its `struct index` values only number them."""
    members = _known_structs(socket.if_nametoindex).keys() - {"index"}
    return type_name(value_type) == "index" and type_name(key_type) in members


def codec(described: Any, size: int, index_of: InterfaceIndex = socket.if_nametoindex) -> Codec:
    known, name = _known_structs(index_of), type_name(described)
    if name in known and known[name].size == size:
        return known[name]
    found = _described(described, known)
    if found and isinstance(described, str) and found.size < size:  # BCC describes an array by its element.
        found = _array(found, size // found.size)
    if not found or found.size != size:
        found = _bytes(name if isinstance(described, str) else f"struct {name}", size)
    if name not in known:
        return found

    def refuse(text: str) -> bytes:
        raise ValueError(f"struct {name} has {size} bytes, not {known[name].size}; declare it __attribute__((packed))")

    return found._replace(parse=refuse)
