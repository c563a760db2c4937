"""Usage: ways_out.py WAY...  Sends to 127.0.0.5 or 2001:db8::5 in each way, and says whether a packet left.

Most ways lead to 127.0.0.6 or 2001:db8::6 instead. Run it in a network namespace where those are local.
"""

import contextlib
import select
import socket
import sys
from socket import AF_INET, AF_INET6, IP_OPTIONS, IP_RETOPTS, IPPROTO_IP, IPPROTO_IPV6, IPV6_RTHDR

FOUR, SIX, UDP_LITE = ("127.0.0.5", 5432), ("2001:db8::5", 5432), 136
HOP = socket.inet_pton(AF_INET6, "2001:db8::6")
LOOSE_ROUTE = b"\1\x83\7\4" + socket.inet_aton("127.0.0.6")
RECORD_ROUTE = b"\1\7\7\4\x83\x83\x83\x83"
SEGMENTS, HOME = bytes([0, 4, 4, 1, 1, 0, 0, 0]) + bytes(16) + HOP, bytes([0, 2, 2, 1, 0, 0, 0, 0]) + HOP
# The destination, the protocol, a socket option and a control message.
WAYS = {
    "plain": (FOUR, 17, None, None),
    "harmless-option": (FOUR, 17, (IPPROTO_IP, IP_OPTIONS, RECORD_ROUTE), None),
    "option": (FOUR, 17, (IPPROTO_IP, IP_OPTIONS, LOOSE_ROUTE), None),
    "tcp-option": (FOUR, 6, (IPPROTO_IP, IP_OPTIONS, LOOSE_ROUTE), None),
    "control-message": (FOUR, 17, None, (IPPROTO_IP, IP_RETOPTS, LOOSE_ROUTE)),
    "routing-header": (SIX, 17, (IPPROTO_IPV6, IPV6_RTHDR, SEGMENTS), None),
    "routing-message": (SIX, 17, None, (IPPROTO_IPV6, IPV6_RTHDR, HOME)),
    "lite": (("127.0.0.6", 5432), UDP_LITE, None, None),
    "lite-allowed": (FOUR, UDP_LITE, None, None),
}

for to, protocol, option, message in map(WAYS.get, sys.argv[1:]):
    kind = socket.SOCK_STREAM if protocol == 6 else socket.SOCK_DGRAM
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3)) as wire,
        socket.socket(AF_INET6 if to is SIX else AF_INET, kind | socket.SOCK_NONBLOCK, protocol) as sock,
    ):
        if option:
            sock.setsockopt(*option)
        with contextlib.suppress(PermissionError, BlockingIOError):
            sock.connect(to)
            sock.sendmsg([b"x"], [message] if message else [])
        print("left" if select.select([wire], [], [], 0.2)[0] else "stopped")
