#!/usr/bin/python3
"""Greets whoever reaches the socket that it was given. It knows nothing of filters."""

import contextlib
import socket

listener = socket.socket(fileno=3)
listener.setblocking(True)
while True:
    connection, peer = listener.accept()
    with connection, contextlib.suppress(OSError):
        connection.sendall(f"hello, {peer[0]}\n".encode())
