"""Echoes on every socket that it was given, and logs whatever reaches it."""

import contextlib
import os
import selectors
import socket
import sys

selector = selectors.DefaultSelector()
for fd in range(3, 3 + int(os.environ["LISTEN_FDS"])):
    selector.register(socket.socket(fileno=fd), selectors.EVENT_READ, "listener")
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)


def note(peer, data):
    os.write(log, f"{str(peer[0]).removeprefix('::ffff:')} {data[:100].hex()}\n".encode())


print("ready", flush=True)
while True:
    for key, _ in selector.select():
        sock = key.fileobj
        if sock.type == socket.SOCK_DGRAM:
            data, peer = sock.recvfrom(65536)
            note(peer, data)
            with contextlib.suppress(OSError):
                sock.sendto(data, peer)
        elif key.data == "listener":
            connection, peer = sock.accept()
            note(peer or ["unix"], b"")
            selector.register(connection, selectors.EVENT_READ, peer or ["unix"])
        else:
            data = b""
            with contextlib.suppress(OSError):
                data = sock.recv(65536)
                sock.sendall(data)
            if data:
                note(key.data, data)
            else:
                selector.unregister(sock)
                sock.close()
