"""c/loops.c, built on first use. Times are nanoseconds for each item."""

from __future__ import annotations

import ctypes
import os
import socket
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from alfwrapper.kernel.bpf import Map, Program

from .bench import PORT, require, tool

SOURCES = Path(__file__).with_name("c")


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        tool("gcc", "-O2", "-Wall", "-shared", "-fPIC", "-o", f"{folder}/loops.so", SOURCES / "loops.c")
        return ctypes.CDLL(f"{folder}/loops.so")


def _call(name: str, *arguments: object) -> int:
    function = getattr(_library(), name)
    function.restype = ctypes.c_long
    result: int = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    require(result >= 0, f"{name}: {os.strerror(-min(result, 0))}")
    return result


def stream(sender: socket.socket, receiver: socket.socket, size: int) -> float:
    return _call("stream", sender.fileno(), receiver.fileno(), size) / size


def handshakes(listener: socket.socket, peers: Sequence[bytes], outgoing: bool = False, own: str = "::1") -> float:
    address = socket.inet_pton(socket.AF_INET6, own)
    return _call("handshakes", listener.fileno(), PORT, b"".join(peers), len(peers), outgoing, address) / len(peers)


def echoes(server: socket.socket, client: socket.socket, sources: Sequence[bytes]) -> float:
    return _call("echoes", server.fileno(), client.fileno(), PORT, b"".join(sources), len(sources)) / len(sources)


def inject(sock: socket.socket, frames: Sequence[bytes]) -> float:
    return _call("inject", sock.fileno(), b"".join(frames), len(frames[0]), len(frames)) / len(frames)


def judge(program: Program, frames: Sequence[bytes]) -> tuple[float, bytes]:
    """Also gives the low byte of each result."""
    results = ctypes.create_string_buffer(len(frames))
    return _call("judge", program.fd, b"".join(frames), len(frames[0]), len(frames), results) / len(frames), results.raw


def fill(table: Map, keys: Sequence[bytes], value: bytes) -> None:
    _call("fill", table.fd, b"".join(keys), table.shape.key_size, len(keys), value)
