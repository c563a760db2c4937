"""Usage: open_ports.py LOG PORT...  Answers on TCP and UDP, over IPv4 and IPv6, and notes each client in LOG."""

import select
import socket
import sys

listeners = []
for port in map(int, sys.argv[2:]):
    listeners.append(socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True))
    listeners.append(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))
    listeners[-1].bind(("", port))
while True:
    for sock in select.select(listeners, [], [])[0]:
        if sock.type == socket.SOCK_STREAM:
            peer = sock.accept()[1]
        else:
            sock.sendto(b"hello", peer := sock.recvfrom(99)[1])
        with open(sys.argv[1], "a") as log:
            print(peer[0].removeprefix("::ffff:"), file=log)
