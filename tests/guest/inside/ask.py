"""Usage: ask.py tcp|udp|udp-briefly|http PORT SOURCE[,TTL]...  Prints the first line of the answer to each source."""

import _socket as socket  # Importing `socket` would double the time that this takes to start.
import sys

# On loopback a handshake is over when connect() returns. An answer may have to wait for a compile.
HANDSHAKE, ANSWER = 0.25, 90


def ask(protocol, port, source, ttl=None):
    family, target = (socket.AF_INET6, "::1") if ":" in source else (socket.AF_INET, "127.0.0.1")
    sock = socket.socket(family, socket.SOCK_DGRAM if "udp" in protocol else socket.SOCK_STREAM)
    sock.bind((source.encode(), 0))
    if ttl:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, int(ttl))
    sock.settimeout(HANDSHAKE)
    try:
        sock.connect((target.encode(), port))
        if protocol != "tcp":
            sock.send(b"GET / HTTP/1.0\r\n\r\n" if protocol == "http" else b"ping")
    except TimeoutError:
        return "dropped"
    except ConnectionRefusedError:
        return "refused"
    sock.settimeout(2 if protocol == "udp-briefly" else ANSWER)
    try:
        return sock.recv(4096).decode().partition("\n")[0].strip().replace("::ffff:", "") or "closed"
    except TimeoutError:
        return "unanswered"
    except ConnectionError:
        return "reset"


for each in sys.argv[3:]:
    print(ask(sys.argv[1], int(sys.argv[2]), *each.split(",")))
