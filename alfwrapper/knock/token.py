"""The token of docs/programming.md."""

from __future__ import annotations

import os
import time
from _blake2 import blake2s  # The same as hashlib's, which would load OpenSSL at every start.
from typing import TYPE_CHECKING

from ..addresses.prefixes import Prefix

if TYPE_CHECKING:
    from .keys import Key

_MAGIC = b"ALFK"


# The fields in order, each with the width in bytes of its items and their number. Numbers are big-endian.
# The filter's `struct alf_token` is generated from this.
FIELDS = {
    "magic": (4, 1), "version": (1, 1), "family": (1, 1), "port": (2, 1), "key_id": (4, 1),
    "nonce": (4, 3), "time_ms": (8, 1), "admit": (8, 2), "tag": (8, 2),
}  # fmt: skip
_SIZES = {name: width * count for name, (width, count) in FIELDS.items()}


def looks_like_one(payload: bytes) -> bool:
    return len(payload) == sum(_SIZES.values()) and payload.startswith(_MAGIC)


def _packed(**fields: int | bytes) -> bytes:
    return b"".join(
        value.to_bytes(size, "big") if isinstance(value := fields[name], int) else value.ljust(size, b"\0")
        for name, size in _SIZES.items()
        if name != "tag"
    )


def make(key: Key, port: int, admit: Prefix | None = None, time_ms: int | None = None, nonce: bytes = b"") -> bytes:
    body = _packed(
        magic=_MAGIC,
        version=1,
        family=admit.version if admit else 0,
        port=port,
        key_id=key.id,
        nonce=nonce or os.urandom(_SIZES["nonce"]),
        time_ms=time.time_ns() // 10**6 if time_ms is None else time_ms,
        admit=admit.packed if admit else b"",
    )
    return body + blake2s(body, key=key.secret, digest_size=_SIZES["tag"]).digest()
