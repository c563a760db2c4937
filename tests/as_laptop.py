"""Runs the command as on Windows or macOS, as far as Linux can imitate that: with only what Python has on both.

Usage: as_laptop.py PLATFORM WORD...
"""

# ruff: noqa: F401  The standard library must look at the real system before that is hidden.
import argparse
import ctypes
import os
import re
import select
import shutil
import signal
import socket
import sys
import threading
import time

MISSING_MODULES = "fcntl grp posix pwd resource syslog termios"
PORTABLE = {
    os: r"O_(APPEND|CREAT|EXCL|RDONLY|RDWR|TRUNC|WRONLY)|PathLike|chmod|close|curdir|devnull|dup2?|environ|fdopen"
    r"|fs(de|en)code|fstat|fsync|get_terminal_size|getcwd|getenv|getpid|isatty|listdir|l?stat|makedirs|mkdir|name|open"
    r"|fspath|pardir|path|read|sep|set_inheritable|stat_result|strerror|terminal_size|unlink|urandom|write",
    socket: r"AF_INET6?|AF_UNSPEC|IPPROTO_(TCP|UDP)|SHUT_.*|SOCK_(DGRAM|STREAM)|SOL_SOCKET|SO_(ERROR|LINGER|REUSEADDR)"
    r"|TCP_NODELAY|AddressFamily|SocketKind|gaierror|getaddrinfo|inet_.*|socket|timeout",
    select: "select",
    signal: "SIG(INT|TERM|_DFL|_IGN)|signal",
    time: "(monotonic|time)(_ns)?|sleep",
}


def select_sockets(*lists_and_timeout, real=select.select):
    """Windows waits only for sockets, and for at least one."""
    waited_for = [each for some in lists_and_timeout[:3] for each in some]
    assert waited_for and all(isinstance(each, socket.socket) for each in waited_for)
    return real(*lists_and_timeout)


for module, kept in PORTABLE.items():
    for name in [name for name in vars(module) if not re.fullmatch(f"_.*|{kept}", name)]:
        delattr(module, name)
sys.modules.update(dict.fromkeys([*MISSING_MODULES.split(), "alfwrapper.kernel"]))
select.select = select_sockets
socket.socket.sendmsg = socket.socket.recvmsg = None
ctypes.FormatError = os.strerror
sys.platform = sys.argv.pop(1)

from alfwrapper.cli import main  # noqa: E402

sys.exit(main())
