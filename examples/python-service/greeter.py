"""An ordinary socket-activated service. The rules are in greeter.socket."""

import contextlib
import socket

from systemd.daemon import listen_fds

(descriptor,) = listen_fds()
listener = socket.socket(fileno=descriptor)
listener.setblocking(True)
while True:
    connection, peer = listener.accept()
    with connection, contextlib.suppress(OSError):
        connection.sendall(f"hello, {peer[0]}\n".encode())
