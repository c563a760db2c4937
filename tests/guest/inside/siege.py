"""Usage: siege.py REPORT SOURCE,HOST,PORT...  Asks web servers in a loop, and adds its counts to REPORT at SIGTERM.

A connection whose handshake has ended stays open for an answer.
"""

import _socket as socket
import contextlib
import select
import signal
import sys
import time

LIMIT = 900
# The containers need the guest's one processor too. Starting any of our commands there takes over a second.
PAUSE = 0.2

report, visits = sys.argv[1], [each.split(",") for each in sys.argv[2:]]
rounds, answers, waiting = 0, [], {}
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
deadline = time.monotonic() + LIMIT
try:
    manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    manager.sendto(b"READY=1", "/run/systemd/notify")
    while time.monotonic() < deadline:
        calls = {}
        for source, host, port in visits:
            sock = socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET)
            sock.bind((source.encode(), 0))
            sock.setblocking(False)
            sock.connect_ex((host.encode(), int(port)))
            calls[sock] = f"{host},{port}"
        rounds += 1
        time.sleep(PAUSE)
        for sock, where in calls.items():
            try:
                sock.send(b"GET / HTTP/1.0\r\n\r\n")
                waiting[sock] = where
            except OSError:
                sock.close()
        for sock in {*select.select(list(waiting), [], [], 0)[0], *list(waiting)[:-500]}:
            with contextlib.suppress(OSError):
                answers += [waiting[sock]] if sock.recv(4) else []
            del waiting[sock]
            sock.close()
finally:
    with open(report, "a") as file:
        print(rounds, *answers, file=file)
