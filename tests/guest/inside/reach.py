"""Usage: reach.py HOST PORT...  Prints connected, refused or dropped for each TCP port."""

import _socket as socket  # Importing `socket` would double the time that this takes to start.
import sys

HANDSHAKE = 0.3  # Over a veth pair, the kernel has ended it by the time that this process waits.


def reach(host, port):
    sock = socket.socket()
    sock.settimeout(HANDSHAKE)
    try:
        sock.connect((host.encode(), int(port)))
    except TimeoutError:
        return "dropped"
    except ConnectionRefusedError:
        return "refused"
    return "connected"


print(*(reach(sys.argv[1], port) for port in sys.argv[2:]))
