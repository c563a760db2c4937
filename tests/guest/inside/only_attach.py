"""Usage: only_attach.py ADDRESS PROGRAM...  Lets only ADDRESS reach the passed socket, and ignores its queue."""

import ctypes
import os
import socket
import struct
import sys

SO_ATTACH_FILTER = 26
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
IPV4_SOURCE = (12 - 0x100000) % 2**32

allowed = int.from_bytes(socket.inet_aton(sys.argv[1]), "big")
steps = [(LOAD_WORD, 0, 0, IPV4_SOURCE), (JUMP_IF_EQUAL, 0, 1, allowed), (RETURN, 0, 0, 2**32 - 1), (RETURN, 0, 0, 0)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
listener = socket.socket(fileno=3)
listener.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)))
os.execv(sys.argv[2], sys.argv[2:])
