"""Address rules with no privilege at all: classic BPF, or TCP-MD5 keys where the kernel refuses that on TCP."""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections.abc import Sequence

from ...addresses import prefixes
from ...bpf import backends
from ...errors import Error, say
from ...kernel import libc, sockets
from ...rules.model import DENY, NOT_LISTED, Policy
from ...rules.ranges import Ranges
from ...rules.ranges import of as flattened

_LOAD_WORD, _LOAD_PROTOCOL, _RETURN, _JUMP, _IF_EQUAL, _IF_ABOVE = 0x20, 0x28, 0x06, 0x05, 0x15, 0x25
_NETWORK, _PROTOCOL = -0x100000, -0x1000
_MAX_INSTRUCTIONS = 4096
_TCP_MD5SIG_EXT, _WITH_PREFIX = 32, 1
_MAPPED = (prefixes.MAPPED << 32, prefixes.MAPPED << 32 | 0xFFFFFFFF)

Instruction = tuple[int, int, int, int]
Span = tuple[int, int]


class TooMany(Exception):
    """The rules do not fit the socket's option memory."""


def _denied(ranges: Ranges, closed: bool) -> list[Span]:
    spans: list[Span] = []
    for first, last, listing in ranges.spans():
        if listing == DENY or (closed and listing == NOT_LISTED):
            if spans and spans[-1][1] + 1 == first:
                first = spans.pop()[0]
            spans.append((first, last))
            if len(spans) > _MAX_INSTRUCTIONS:
                raise TooMany
    return spans


def _return_if_at_most(version: int, limit: int, result: int) -> list[Instruction]:
    """Compares a word at a time, and falls out of its end when the source is above the limit."""
    words = list(struct.unpack(f">{prefixes.BITS[version] // 32}I", limit.to_bytes(prefixes.BITS[version] // 8, "big")))
    while len(words) > 1 and words[-1] == 0xFFFFFFFF:
        words.pop()
    code: list[Instruction] = []
    for number, word in enumerate(words):
        rest = 3 * (len(words) - 1 - number)
        if version == 6:
            code.append((_LOAD_WORD, 0, 0, _NETWORK + 8 + 4 * number))
        code.append((_IF_ABOVE, rest + 1, 0, word))
        if rest:
            code.append((_IF_EQUAL, 0, rest - 1, word))
    return [*code, (_RETURN, 0, 0, result)]


def _family(version: int, spans: list[Span]) -> list[Instruction]:
    code: list[Instruction] = [(_LOAD_WORD, 0, 0, _NETWORK + 12)] if version == 4 else []
    for first, last in spans:
        if first:
            code += _return_if_at_most(version, first - 1, -1)
        code += _return_if_at_most(version, last, 0)
    return [*code, (_RETURN, 0, 0, -1)]


def _attach_classic(sock: socket.socket, denied: dict[int, list[Span]]) -> None:
    # No rule starts or ends inside the mapped block, so it sorts between whole spans or into one.
    four, six = _family(4, denied[4]), _family(6, sorted([*denied[6], _MAPPED]))
    start: list[Instruction] = [(_LOAD_PROTOCOL, 0, 0, _PROTOCOL), (_IF_EQUAL, 1, 0, 0x0800), (_JUMP, 0, 0, len(four))]
    code = start + four + six
    if len(code) > _MAX_INSTRUCTIONS:
        raise TooMany
    program = libc.buffer(b"".join(struct.pack("=HBBI", *each[:3], each[3] & 0xFFFFFFFF) for each in code))
    sock.setsockopt(socket.SOL_SOCKET, sockets.SO_ATTACH_FILTER, struct.pack("HP", len(code), libc.address(program)))


def _add_keys(sock: socket.socket, denied: dict[int, list[Span]]) -> None:
    """The kernel drops, in silence, what comes from a key's prefix without its signature. Nobody has these keys."""
    secret = os.urandom(32)
    covered = [prefix for version in denied for span in denied[version] for prefix in prefixes.cover(version, *span)]
    # The guard looks for at least one key. TCP never talks to a multicast address.
    for prefix in covered or [prefixes.named("multicast")[sock.family == socket.AF_INET6]]:
        if prefix.version == 6 and prefix.network >> 32 == prefixes.MAPPED:
            continue  # The kernel would read it as IPv4, and refuses such sources by itself.
        if sock.family == socket.AF_INET:
            address = struct.pack("=H2x4s", sock.family, prefix.packed)
        else:
            number = prefix.network | _MAPPED[0] if prefix.version == 4 else prefix.network
            address = struct.pack("=H6x16s", sock.family, number.to_bytes(16, "big"))
        key = struct.pack("=128sBBHi80s", address, _WITH_PREFIX, prefix.length, len(secret), 0, secret)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, key)


def filter_socket(sock: socket.socket, ranges: dict[int, Ranges], closed: bool) -> str:
    """Gives the name of the mechanism."""
    reachable = sockets.versions(sock)
    denied = {version: _denied(ranges[version], closed) if version in reachable else [] for version in ranges}
    try:
        try:
            _attach_classic(sock, denied)
            return "classic BPF"
        except (PermissionError, TooMany):
            if not sockets.is_tcp(sock):
                raise
        _add_keys(sock, denied)
        return "TCP-MD5 keys"
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise TooMany from None
        raise


def attach(policy: Policy, given: Sequence[socket.socket]) -> None:
    """These filters have no maps or programs to be found by."""
    try:
        used = {filter_socket(sock, flattened(policy), policy.closed) for sock in given}
    except TooMany:
        fix = f"use fewer and shorter ones, or listen on IPv4 alone, or {backends.ENABLE_BROKER}"
        raise Error(f"these prefixes are too many to enforce without privilege; {fix}") from None
    except OSError as error:
        cause = f"this kernel filters nothing without privilege ({error.strerror})"
        raise Error(f"{cause}; {backends.ENABLE_BROKER}") from None
    for sock in given:
        sockets.lock(sock)
    say(f"no CAP_BPF and no broker, so the rules hold through {' and '.join(sorted(used))}, without status or reload")
