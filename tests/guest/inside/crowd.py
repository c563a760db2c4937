"""Usage: crowd.py COUNT  Asks the local resolver from so many addresses, and prints those that get no answer."""

import ipaddress
import socket
import sys

for number in range(int(sys.argv[1])):
    source = str(ipaddress.ip_address("127.16.0.1") + number)
    name = b"\4%04d\7example\3net\0" % (number // 20)  # One in twenty makes it ask upstream.
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((source, 0))
        sock.settimeout(10)
        sock.sendto(b"\0\1\1\0\0\1\0\0\0\0\0\0" + name + b"\0\1\0\1", ("127.0.0.1", 53))
        try:
            assert sock.recv(512).endswith(socket.inet_aton("192.0.2.99"))
        except socket.timeout:
            print(source)
