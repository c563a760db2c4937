"""BLAKE2s's state after the key's block (RFC 7693), which hashlib does not give out.

With it, the filter verifies a token in one compression instead of two.
"""

from __future__ import annotations

import struct

_IV = (0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19)
_ORDERS = (
    "0123456789abcdef", "ea489fd61c02b753", "b8c052fdae367194", "7931dcbe265a40f8", "905724afe1bc683d",
    "2c6a0b834d75fe19", "c51fed4a0763928b", "db7ec13950f4862a", "6fe9b308c2d714a5", "a2847615fb9e3cd0",
)  # fmt: skip
_MIXES = ("048c", "159d", "26ae", "37bf", "05af", "16bc", "278d", "349e")
_TAG_SIZE = 16
_WORD = 0xFFFFFFFF


def _rotate(word: int, by: int) -> int:
    return (word >> by | word << 32 - by) & _WORD


def keyed_state(secret: bytes) -> bytes:
    start = [_IV[0] ^ 0x01010000 ^ len(secret) << 8 ^ _TAG_SIZE, *_IV[1:]]
    block = struct.unpack("<16I", secret.ljust(64, b"\0"))
    v = [*start, *_IV]
    v[12] ^= 64
    for order in _ORDERS:
        words = (block[int(digit, 16)] for digit in order)
        for mix in _MIXES:
            a, b, c, d = (int(digit, 16) for digit in mix)
            for first, second in ((16, 12), (8, 7)):
                v[a] = (v[a] + v[b] + next(words)) & _WORD
                v[d] = _rotate(v[d] ^ v[a], first)
                v[c] = (v[c] + v[d]) & _WORD
                v[b] = _rotate(v[b] ^ v[c], second)
    return struct.pack("<8I", *(start[i] ^ v[i] ^ v[i + 8] for i in range(8)))
