"""Writes entries with fields to the journal."""

from __future__ import annotations

import socket
from collections.abc import Mapping

from ..errors import printable

SOCKET = "/run/systemd/journal/socket"
_INFO = 6


def connect() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        sock.connect(SOCKET)
    except OSError:
        sock.close()
        raise
    sock.settimeout(1)
    return sock


def write(message: str, fields: Mapping[str, object]) -> None:
    """A line break is escaped, so no value can add a field. It connects anew, in case journald has restarted."""
    entry = {"MESSAGE": message, "PRIORITY": _INFO, "SYSLOG_IDENTIFIER": "alfwrapper", **fields}
    with connect() as sock:
        sock.send("".join(f"{key}={printable(str(value))}\n" for key, value in entry.items()).encode())
