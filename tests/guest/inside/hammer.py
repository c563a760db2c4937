"""Usage: hammer.py SOURCE PORT REPORT  Connects again and again until SIGTERM, then writes its counts to REPORT."""

import collections
import json
import select
import signal
import socket
import sys
import time

LIMIT = 900
# The services need the guest's one processor too. Starting any of our commands there takes over a second.
PAUSE = 0.05

source, port, report = sys.argv[1], int(sys.argv[2]), sys.argv[3]
counts = {"attempts": 0, "handshakes": 0}
kept = collections.deque()
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
deadline = time.monotonic() + LIMIT
try:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.sendto(b"READY=1", "/run/systemd/notify")
    while time.monotonic() < deadline:
        sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        sock.bind((source, 0))
        sock.connect_ex(("127.0.0.1", port))
        counts["attempts"] += 1
        time.sleep(PAUSE)
        if select.select([], [sock], [], 0)[1] and not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            counts["handshakes"] += 1
            kept.append(sock)
            if len(kept) > 200:
                kept.popleft().close()
        else:
            sock.close()
finally:
    with open(report, "w") as file:
        json.dump(counts, file)
