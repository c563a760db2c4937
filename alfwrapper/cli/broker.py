from __future__ import annotations

import argparse
import os
import socket
from typing import NoReturn

from ..addresses import values
from ..bpf.broker import server
from ..bpf.broker.session import Settings
from ..bpf.compiler import cache
from ..errors import Error
from ..kernel import listening, privileges
from .arguments import typed


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--filters N] [--memory MIB]"
    quota = typed(lambda text: values.number(text, 1, 10**6, "a quota"))
    parser.add_argument("--filters", type=quota, default=16, metavar="N", help="filters per user (16)")
    parser.add_argument("--memory", type=quota, default=512, metavar="MIB", help="kernel memory per user (512)")


def execute(options: argparse.Namespace) -> NoReturn:
    if listening.passed_count() != 1 or not all(map(privileges.has, (privileges.BPF, privileges.SYS_ADMIN))):
        raise Error("systemd starts the broker; run `systemctl enable --now alfwrapper-broker.socket`")
    folder = os.environ.get("CACHE_DIRECTORY")
    store = cache.Cache(folder, os.geteuid()) if folder else cache.SYSTEM
    settings = Settings(options.filters, options.memory << 20, store, os.memfd_create("locks"))
    server.serve(socket.socket(fileno=listening.FIRST_FD), settings)
