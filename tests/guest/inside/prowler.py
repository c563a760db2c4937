"""Usage: prowler.py SOURCE LOG PORT...  Tries every port in a loop, and notes each one that lets it in.

A TCP port that is in LOG is left alone, or an unprotected sshd would be swamped. 53 is asked over UDP too.
Every third round adds a line to LOG.rounds.
"""

import select
import socket
import sys
import time

LIMIT = 1500
# The services need the guest's one processor too. Starting any of our commands there takes over a second.
PAUSE = 0.2
QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\x09localhost\0\0\1\0\1"

source, log, ports = sys.argv[1], sys.argv[2], list(map(int, sys.argv[3:]))


def note(text):
    with open(log, "a") as file:
        print(text, file=file)


resolver = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
resolver.bind((source, 0))
deadline, rounds = time.monotonic() + LIMIT, 0
while time.monotonic() < deadline:
    with open(log, "a+") as file:
        file.seek(0)
        leaked = file.read().split()
    tight = [port for port in ports if str(port) not in leaked]
    attempts = {socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK): port for port in tight}
    for sock, port in attempts.items():
        sock.bind((source, 0))
        sock.connect_ex(("127.0.0.1", port))
    resolver.sendto(QUERY, ("127.0.0.1", 53))
    time.sleep(PAUSE)
    for sock in select.select([], attempts, [], 0)[1]:
        if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            note(attempts[sock])
    while select.select([resolver], [], [], 0)[0]:
        resolver.recv(512)
        note("53/udp")
    for sock in attempts:
        sock.close()
    if (rounds := rounds + 1) % 3 == 0:
        with open(f"{log}.rounds", "a") as file:
            print(rounds, file=file)
