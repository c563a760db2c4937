"""Usage: feed_server.py FOLDER  Serves FOLDER/response, a whole HTTP response, on https://127.0.0.1:8443."""

import contextlib
import socket
import ssl
import sys
from pathlib import Path

folder = Path(sys.argv[1])
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
with context.wrap_socket(socket.create_server(("127.0.0.1", 8443)), server_side=True) as listener:
    (folder / "ready").touch()
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall((folder / "response").read_bytes())
