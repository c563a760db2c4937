"""Usage: scan.py ROUNDS WAIT HOSTS PORT...  Prints what answers at each of HOSTS, over TCP and UDP.

HOSTS are separated by commas. Each round takes WAIT seconds, and ends with a line that has a dot.
"""

import contextlib
import itertools
import select
import socket
import sys
import time

rounds, wait, hosts, ports = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3].split(","), list(map(int, sys.argv[4:]))
KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}

for _ in range(rounds):
    tried = {}
    for host, kind, port in itertools.product(hosts, KINDS, ports):
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, KINDS[kind] | socket.SOCK_NONBLOCK)
        tried[sock] = f"{host} {kind}:{port}"
        with contextlib.suppress(OSError):
            sock.connect((host, port))
            sock.send(b"?")
    time.sleep(wait)
    streams = [sock for sock in tried if sock.type == socket.SOCK_STREAM]
    readable, writable, _ = select.select(tried.keys() - streams, streams, [], 0)
    for sock in (*readable, *writable):
        with contextlib.suppress(OSError):
            sock.getpeername() if sock in streams else sock.recv(99)
            print(tried[sock])
    for sock in tried:
        sock.close()
    print(".", flush=True)
