"""Sends each datagram back. The rules are in echo.socket."""

import contextlib
import socket

sock = socket.socket(fileno=3)
sock.setblocking(True)
while True:
    data, peer = sock.recvfrom(65535)
    with contextlib.suppress(OSError):
        sock.sendto(data, peer)
