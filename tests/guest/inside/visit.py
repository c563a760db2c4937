"""Usage: visit.py [+]SOURCE,HOST,PORT...  Asks web servers, and prints served, dropped, refused or silent for each.

Those with a plus are asked first, again and again until they are served. Then the others are asked once, together.
"""

import _socket as socket  # Importing `socket` would double the time that this takes to start.
import sys
import time

PATIENCE, HANDSHAKE = 90, 1


def call(source, host, port):
    sock = socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET)
    sock.bind((source.encode(), 0))
    sock.setblocking(False)
    sock.connect_ex((host.encode(), int(port)))
    return sock


def outcome(sock, until):
    try:
        sock.settimeout(max(until - time.monotonic(), 0.01))
        try:
            sock.send(b"GET / HTTP/1.0\r\n\r\n")
        except TimeoutError:
            return "dropped"
        sock.settimeout(5)
        return "served" if sock.recv(4) == b"HTTP" else "silent"
    except ConnectionRefusedError:
        return "refused"
    except OSError:
        return "silent"
    finally:
        sock.close()


def insist(visit):
    deadline = time.monotonic() + PATIENCE
    while (found := outcome(call(*visit), time.monotonic() + HANDSHAKE)) != "served" and time.monotonic() < deadline:
        time.sleep(0.5)
    return found


results = {each: insist(each[1:].split(",")) for each in sys.argv[1:] if each.startswith("+")}
calls = {each: call(*each.split(",")) for each in sys.argv[1:] if each not in results}
end = time.monotonic() + HANDSHAKE
results.update({each: outcome(sock, end) for each, sock in calls.items()})
print(*map(results.get, sys.argv[1:]))
