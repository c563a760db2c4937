"""What this machine supports, found by trying it. Nothing here sends a packet or leaves a trace."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import Callable

from ..bpf import backends
from ..bpf.compiler import cache, child
from ..bpf.loader import Loader
from ..enforce.targets import unprivileged
from ..errors import Error
from ..kernel import bpf, cgroups, chosen_ports, diag, privileges, sockets
from ..rules.ranges import flatten
from ..rules.table import KINDS

_RETURN_0 = bpf.INSTRUCTION.pack(0xB7, 0, 0, 0) + bpf.INSTRUCTION.pack(0x95, 0, 0, 0)
_CALL_TAI = bpf.INSTRUCTION.pack(bpf.CALL, 0, 0, 208)


def _loads(kind: int, code: bytes = b"") -> Callable[[], object]:
    return lambda: bpf.Program.load("probe", kind, code + _RETURN_0)


def _all_rules_attach() -> bool:
    with socket.socket() as sock:
        loaded = Loader(os.geteuid()).create("doctor", list(KINDS), ["tcp"], [sock], 1)
        sock.setsockopt(socket.SOL_SOCKET, sockets.SO_ATTACH_BPF, loaded.programs["tcp"].fd)
    return True


def _filters_unprivileged() -> str:
    before = privileges.capabilities()
    privileges.set_capabilities(0, *before[1:])
    try:
        with socket.socket() as sock:
            return unprivileged.filter_socket(sock, {version: flatten([], version) for version in (4, 6)}, closed=True)
    finally:
        privileges.set_capabilities(*before)


def _can_destroy() -> bool:
    """Tried on a listener of our own, bound to loopback."""
    with socket.create_server(("127.0.0.1", 0)) as sock:
        diag.destroy(next(entry for entry in diag.listeners() if entry.cookie == sockets.cookie(sock)))
    return True


def _can_trace() -> bool:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            scope = int(file.read())
    except FileNotFoundError:
        return True
    return scope == 0 or (scope < 3 and privileges.has(privileges.SYS_PTRACE))


def _cache_is_usable() -> bool:
    cache.SYSTEM.write("probe", b"probe", public=True)
    if cache.SYSTEM.read("probe") is None:
        return False
    os.unlink(f"{cache.SYSTEM.folder}/probe")
    return True


def _tried(what: str, probe: Callable[[], object], fix: str, can_try: bool = True) -> tuple[str, str, str]:
    if not can_try:
        return "unknown", what, "run `doctor` as root to find out"
    with suppress(OSError, Error, bpf.Rejected):
        if probe():
            return "ok", what, ""
    return "lacks", what, fix


def results() -> list[tuple[str, str, str]]:
    """For each feature: "ok" or "lacks" or "unknown", its name, and how to fix it."""
    loads, root = privileges.can_load(), privileges.has(privileges.NET_ADMIN) and os.geteuid() == 0
    newer, more_memory = "use Linux 6.1 or later", "fix the above, or `sysctl -w net.core.optmem_max=131072`"
    with_btf, with_md5 = "use a kernel with CONFIG_DEBUG_INFO_BTF", "use the broker, or a kernel with CONFIG_TCP_MD5SIG"
    return [
        _tried("privilege to load filters", privileges.can_load, "run as root, or with CAP_BPF, or use the broker"),
        _tried("BCC", child.find_bcc, "run `apt install python3-bpfcc`"),
        _tried("eBPF socket filters", _loads(bpf.SOCKET_FILTER), "use a kernel with CONFIG_BPF_SYSCALL", loads),
        _tried("signed knocks", _loads(bpf.SOCKET_FILTER, _CALL_TAI), newer, loads),
        _tried("all stock rules at once", _all_rules_attach, more_memory, loads),
        _tried("destination-port knocks", _loads(bpf.SK_LOOKUP), newer, root),
        _tried("cgroup v2", cgroups.mount_point, "to filter whole services, mount cgroup2 on an empty folder"),
        _tried("writable cgroup v2", cgroups.probe, "mount cgroup2 read-write; a container may need an option for it"),
        _tried("cgroup filters", _loads(bpf.CGROUP_SKB), "use a kernel with CONFIG_CGROUP_BPF", root),
        _tried("XDP", _loads(bpf.XDP), newer, root),
        _tried("listing sockets", lambda: diag.listeners() is not None, "run `modprobe -a tcp_diag udp_diag`"),
        _tried("telling UDP servers from clients", lambda: chosen_ports.cookies() is not None, with_btf, root),
        _tried("deny --kill", _can_destroy, "use a kernel with CONFIG_INET_DIAG_DESTROY", root),
        _tried("compile cache", _cache_is_usable, f"make {cache.SYSTEM.folder} writable by root alone", root),
        _tried("systemd", lambda: os.path.isdir("/run/systemd/system"), "use `run --listen`, which needs no units"),
        _tried("taking sockets for attach", _can_trace, "run `attach` as root, or filter with `run`"),
        _tried("broker", backends.broker_listens, backends.ENABLE_BROKER),
        _tried("TCP rules with no privilege", _filters_unprivileged, with_md5),
    ]
