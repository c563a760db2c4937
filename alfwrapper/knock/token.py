"""The token of docs/protocol.md."""

from __future__ import annotations

import os
import struct
import time
from hashlib import blake2s

from ..parsing.prefixes import Prefix
from .keys import Key

_BODY = struct.Struct(">4sBBHI12sQ16s")
_MAGIC, _TAG_SIZE = b"ALFK", 16


def looks_like_one(payload: bytes) -> bool:
    return len(payload) == _BODY.size + _TAG_SIZE and payload.startswith(_MAGIC)


def make(key: Key, port: int, admit: Prefix | None = None, time_ms: int | None = None, nonce: bytes = b"") -> bytes:
    family, address = (admit.version, admit.packed) if admit else (0, b"")
    time_ms = time.time_ns() // 10**6 if time_ms is None else time_ms
    body = _BODY.pack(_MAGIC, 1, family, port, key.id, nonce or os.urandom(12), time_ms, address)
    return body + blake2s(body, key=key.secret, digest_size=_TAG_SIZE).digest()
