"""A program that binds its own ports, and does what it is told: one line of Python in, one line of JSON out."""

import contextlib
import json
import os
import socket
import sys
import threading

MPTCP = 262
sockets, peers = {}, set()


def _background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _echo(connection):
    with connection:
        while data := connection.recv(65536):
            connection.sendall(data)


def _serve(sock):
    while True:
        if sock.type == socket.SOCK_DGRAM:
            data, peer = sock.recvfrom(65536)
            if peer is None:
                return
            peers.add(peer[0].removeprefix("::ffff:"))
            with contextlib.suppress(OSError):
                sock.sendto(data, peer)
        else:
            connection, peer = sock.accept()
            peers.add(peer[0].removeprefix("::ffff:"))
            _background(_echo, connection)


def _make(kind, host="::"):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if kind == "udp":
        return socket.socket(family, socket.SOCK_DGRAM)
    return socket.socket(family, socket.SOCK_STREAM, MPTCP if kind == "mptcp" else 0)


def listen(kind, port):
    sock = sockets[kind, port] = _make(kind)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("::", port))
    if kind != "udp":
        sock.listen()
    _background(_serve, sock)


def inherit(kind, port, fd):
    sockets[kind, port] = socket.socket(fileno=fd)
    _background(_serve, sockets[kind, port])


def close(kind, port):
    with sockets.pop((kind, port)) as sock, contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def ask(how, host, port, wait=5):
    """Sends "ping" in one of several ways, and gives the answer."""
    with _make({"fastopen": "tcp", "sendto": "udp", "control": "udp"}.get(how, how), host) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, wait.to_bytes(16, "little"))
        if how in ("fastopen", "sendto"):
            sock.sendto(b"ping", socket.MSG_FASTOPEN if how == "fastopen" else 0, (host, port))
        else:
            sock.connect((host, port))
            control = (socket.IPPROTO_IPV6, socket.IPV6_TCLASS) if ":" in host else (socket.IPPROTO_IP, socket.IP_TOS)
            sock.sendmsg([b"ping"], [(*control, bytes(4))] if how == "control" else [])
        return sock.recv(100).decode()


def peer_of(kind, source, host, port):
    with _make(kind, host) as sock:
        sock.bind((source, 0))
        sock.connect((host, port))
        return sock.getpeername()[0]


def may_reach(tcp, host, port):
    """Nothing answers, so any outcome but EPERM means that the rules let it go."""
    with _make("tcp" if tcp else "udp", host) as sock:
        sock.setblocking(False)
        return sock.connect_ex((host, port)) != 1


print(json.dumps(os.getpid()), flush=True)
for line in sys.stdin:
    try:
        result = eval(line)
    except OSError as error:
        result = type(error).__name__
    print(json.dumps(result, default=sorted), flush=True)
