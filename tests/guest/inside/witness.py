"""Greets on every passed socket. With a file as its argument, it notes each start and each peer there."""

import os
import select
import socket
import sys

listeners = [socket.socket(fileno=3 + number) for number in range(int(os.environ["LISTEN_FDS"]))]
with open(sys.argv[1] if sys.argv[1:] else os.devnull, "a", buffering=1) as log:
    print("start", file=log)
    while True:
        for listener in select.select(listeners, [], [])[0]:
            connection, address = listener.accept()
            peer = "unix" if listener.family == socket.AF_UNIX else address[0].removeprefix("::ffff:")
            print(peer, file=log)
            with connection:
                try:
                    connection.sendall(f"hello, {peer}\n".encode())
                except OSError:
                    continue
