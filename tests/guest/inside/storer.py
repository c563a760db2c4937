"""Keeps its connections in systemd's descriptor store, and tells each one when it has been passed back."""

import os
import socket

from systemd import daemon

passed = [socket.socket(fileno=3 + number) for number in range(int(os.environ["LISTEN_FDS"]))]
listener, *stored = passed
for connection in stored:
    connection.sendall(b"kept\n")
if not stored:  # One of its own, such as a connection to a database.
    with socket.create_server(("127.0.0.9", 0)) as database:
        ends = [socket.create_connection(database.getsockname(), source_address=("127.0.0.8", 0)), database.accept()[0]]
    daemon.notify("FDSTORE=1\nFDNAME=database", fds=[end.fileno() for end in ends])
daemon.notify("READY=1")
while True:
    connection, address = listener.accept()
    with connection:
        daemon.notify("FDSTORE=1", fds=[connection.fileno()])
        connection.sendall(f"hello, {address[0].removeprefix('::ffff:')}\n".encode())
