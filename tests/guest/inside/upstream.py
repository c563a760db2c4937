"""Usage: upstream.py  A DNS server on 127.0.0.2:5300 for which every name is 192.0.2.99, and web servers."""

import select
import socket

ANSWER = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton("192.0.2.99")

dns = socket.socket(type=socket.SOCK_DGRAM)
dns.bind(("127.0.0.2", 5300))
web = [socket.create_server(address) for address in (("127.0.0.5", 9001), ("127.0.0.5", 9002), ("127.0.0.6", 9001))]
while True:
    for sock in select.select([dns, *web], [], [])[0]:
        if sock is dns:
            query, peer = dns.recvfrom(512)
            question = query[12 : query.index(b"\0", 12) + 5]
            dns.sendto(query[:2] + b"\x81\x80\0\1\0\1\0\0\0\0" + question + ANSWER, peer)
        else:
            with sock.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
