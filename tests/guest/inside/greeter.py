"""Usage: greeter.py ([HOST:]PORT | to=HOST:PORT)...  Binds its own ports, beside any that it is passed.

It greets each client, and tells it whether each `to` address can be reached.
"""

import os
import select
import socket
import sys


def address(text):
    host, _, port = text.rpartition(":")
    return host, int(port)


def outcome(destination):
    try:
        with socket.create_connection(destination) as sock:
            sock.send(b"GET / HTTP/1.0\r\n\r\n")
            return "reached" if sock.recv(99) else "closed"
    except PermissionError:
        return "refused"


destinations = [address(word[3:]) for word in sys.argv[1:] if word.startswith("to=")]
listeners = [socket.create_server(address(word)) for word in sys.argv[1:] if not word.startswith("to=")]
listeners += [socket.socket(fileno=3 + number) for number in range(int(os.environ.get("LISTEN_FDS", 0)))]
if "NOTIFY_SOCKET" in os.environ:
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"])
while True:
    for listener in select.select(listeners, [], [])[0]:
        connection, peer = listener.accept()
        with connection:
            connection.sendall(" ".join([f"hello, {peer[0]}", *map(outcome, destinations)]).encode() + b"\n")
