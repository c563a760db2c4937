"""Usage: talk.py REQUEST...  Speaks each service's own protocol from 127.0.0.1, and prints a word of each answer."""

import socket
import sys
import time

PATIENCE = 90


def exchange(port, data, kind=socket.SOCK_STREAM):
    """A service that has just been started may not listen yet."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            with socket.socket(type=kind) as sock:
                sock.settimeout(30)
                sock.connect(("127.0.0.1", int(port)))
                sock.send(data)
                return sock.recv(4096)
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def dns(name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return socket.inet_ntoa(exchange(53, b"\0\1\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1", socket.SOCK_DGRAM)[-4:])


PROTOCOLS = {
    "http": lambda port, path="": exchange(port, f"GET /{path} HTTP/1.0\r\n\r\n".encode()).split()[1].decode(),
    "redis": lambda port: exchange(port, b"PING\r\n").strip().decode(),
    "postgres": lambda port: "postgres" if exchange(port, bytes.fromhex("0000000804d2162f")) in (b"S", b"N") else "?",
    "ssh": lambda port: exchange(port, b"")[:7].decode(),
    "dns": dns,
}
for request in sys.argv[1:]:
    protocol, *arguments = request.split(":")
    print(PROTOCOLS[protocol](*arguments))
