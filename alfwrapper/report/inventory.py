"""Every listener in this network namespace: which process holds it, and what filters it."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ..addresses import prefixes
from ..addresses.ports import Ports
from ..enforce import metadata, running
from ..enforce.keeper import record
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..kernel import cgroups, diag, sockets

FILTERED, DRY_RUN, LOOPBACK, EPHEMERAL, OPEN = "filtered", "dry run", "loopback only", "ephemeral", "open"
STATES = (FILTERED, DRY_RUN, LOOPBACK, EPHEMERAL, OPEN)
_LOOPBACK_INDEX = 1
_KNOCKS = "hears signed knocks"
# How a classic filter from enforce/targets/unprivileged.py starts: it loads the protocol, and compares it with IPv4's.
_CLASSIC_START = struct.pack("=HBBiHBBI", 0x28, 0, 0, -0x1000, 0x15, 1, 0, 0x0800)


class Holder(NamedTuple):
    pid: int
    fd: int


class Coverage(NamedTuple):
    state: str
    filter: str = ""  # Its name.
    unit: str = ""  # The filter's.
    note: str = ""


def process_name(pid: int) -> str:
    with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return file.read().removesuffix("\n")
    return ""


def is_service_manager(pid: int) -> bool:
    """systemd holds the sockets of many units, so these are not one program's."""
    return process_name(pid) == "systemd"


def _is_loopback(entry: diag.Entry) -> bool:
    address, device = prefixes.from_packed(entry.local), int.from_bytes(entry.identity[36:40], "little")
    return device == _LOOPBACK_INDEX or any(block.covers(address) for block in prefixes.named("localhost"))


def _is_filtered_without_privilege(sock: socket.socket) -> bool:
    """A lock alone does not show it, because some programs lock filters of their own."""
    code = (ctypes.c_uint64 * 4096)()
    count = ctypes.c_uint32(len(code))  # SO_GET_FILTER counts instructions, which Python's getsockopt() cannot do.
    get_filter = (sock.fileno(), socket.SOL_SOCKET, sockets.SO_ATTACH_FILTER, code, ctypes.byref(count))
    if not sockets.is_filtered(sock) or ctypes.CDLL(None).getsockopt(*get_filter):  # It fails for an eBPF program.
        return False
    return bytes(code).startswith(_CLASSIC_START) if count.value else sockets.is_tcp(sock)  # TCP-MD5 keys.


def _size_for(each: RunningFilter, entry: diag.Entry) -> int:
    program = each.loaded.programs.get("tcp" if entry.endpoint.tcp else "udp")
    return max(program.size, 1) if program else 2**32


class Inventory:
    """Each part is fetched once, and only if it is needed."""

    @cached_property
    def listeners(self) -> list[diag.Entry]:
        """A connected UDP socket hears only its peer, so it is left out."""
        return [entry for entry in diag.listeners() if entry.is_unconnected]

    @cached_property
    def _by_endpoint(self) -> dict[sockets.Endpoint, list[diag.Entry]]:
        found: dict[sockets.Endpoint, list[diag.Entry]] = {}
        for entry in self.listeners:
            found.setdefault(entry.endpoint, []).append(entry)
        return found

    def sharing(self, entry: diag.Entry) -> list[diag.Entry]:
        """The other sockets on the same address and port."""
        return [other for other in self._by_endpoint.get(entry.endpoint, ()) if other.cookie != entry.cookie]

    @cached_property
    def _by_process(self) -> dict[int, dict[int, diag.Entry]]:
        """By PID, then by descriptor. Processes that this user may not look into are left out."""
        by_inode, found = {entry.inode: entry for entry in self.listeners}, {}
        for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):
                if own := {fd: by_inode[inode] for inode, fd in sockets.open_in(pid).items() if inode in by_inode}:
                    found[pid] = own
        return found

    @cached_property
    def _holders(self) -> dict[int, list[Holder]]:
        found: dict[int, list[Holder]] = {}
        for pid, entries in self._by_process.items():
            for fd, entry in entries.items():
                found.setdefault(entry.cookie, []).append(Holder(pid, fd))
        return found

    def holders(self, entry: diag.Entry) -> list[Holder]:
        return self._holders.get(entry.cookie, [])

    def held_by(self, pid: int) -> Iterable[diag.Entry]:
        return self._by_process.get(pid, {}).values()

    @cached_property
    def _by_cgroup(self) -> dict[str, list[int]]:
        """The processes that hold listeners, under their own cgroup and each one above it."""
        found: dict[str, list[int]] = {}
        for pid in self._by_process:
            with suppress(OSError, Error):
                path = cgroups.path_of(pid)
                while path != "/":
                    found.setdefault(path, []).append(pid)
                    path = os.path.dirname(path)
        return found

    def processes_in(self, cgroup: str) -> list[int]:
        """Only those that hold listeners."""
        return self._by_cgroup.get(cgroup, [])

    def missed(self, each: RunningFilter) -> list[diag.Entry]:
        """The sockets that a filter was made for and is not on, because `attach` was killed halfway."""
        is_half_on = not all(attachment.is_whole for attachment in each.loaded.attachments)
        return [
            entry
            for entry in each.listeners
            if (
                entry.option_memory < _size_for(each, entry)
                if entry.cookie in each.loaded.label.cookies
                else is_half_on
            )
        ]

    def judged(self, each: RunningFilter) -> list[diag.Entry]:
        """The sockets whose packets really pass through a filter."""
        missed = {entry.cookie for entry in self.missed(each)}
        return list({entry.cookie: entry for entry in each.listeners if entry.cookie not in missed}.values())

    def _covered_by(self, each: RunningFilter) -> Iterator[tuple[diag.Entry, Coverage]]:
        try:
            known = metadata.read(each.loaded)
        except Error:  # It is from another version or damaged, which is a problem of its own. It still filters.
            yield from ((entry, Coverage(FILTERED, each.name)) for entry in self.judged(each))
            return
        for entry in self.judged(each):
            section = known.section(entry.slot)
            if section.filters_incoming:
                yield entry, Coverage(DRY_RUN if section.facts.dry_run else FILTERED, each.name, known.unit)
            else:
                yield entry, Coverage(OPEN, each.name, known.unit, "no rule is for this port")
        if "keys" in each.loaded.label.kinds and (keeper := record.pid(each.loaded)):
            # The keeper's sockets have a filter that drops everything. A user can name any process as the keeper.
            for entry in self.held_by(keeper):
                if not entry.endpoint.tcp and entry.option_memory:
                    yield entry, Coverage(FILTERED, each.name, known.unit, _KNOCKS)

    @cached_property
    def _covered(self) -> dict[int, Coverage]:
        found: dict[int, Coverage] = {}
        for each in running.every():
            for entry, coverage in self._covered_by(each):
                earlier = found.get(entry.cookie)
                if not earlier or coverage.note == _KNOCKS or _rank(coverage) < _rank(earlier):
                    found[entry.cookie] = coverage
        return found

    def _has_unprivileged_filter(self, entry: diag.Entry) -> bool:
        for holder in self.holders(entry) if entry.option_memory else ():
            with suppress(OSError), sockets.take(*holder) as sock:
                if sockets.cookie(sock) == entry.cookie:
                    return _is_filtered_without_privilege(sock)
        return False

    @cached_property
    def _ephemeral_ports(self) -> tuple[range, Ports]:
        """Those that the kernel picks from for a socket that names none, and the ones that it leaves out."""
        with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
            first, last = map(int, file.read().split())
        with open("/proc/sys/net/ipv4/ip_local_reserved_ports") as file:
            reserved = file.read().strip()
        return range(first, last + 1), Ports.parse(reserved) if reserved else Ports(())

    def is_ephemeral(self, entry: diag.Entry) -> bool:
        """Whether it looks like a client's UDP socket. The kernel's own, such as WireGuard's, have no inode."""
        if entry.endpoint.tcp or not entry.inode:
            return False
        picked, reserved = self._ephemeral_ports
        return entry.port in picked and not reserved.covers(entry.slot)

    def coverage(self, entry: diag.Entry) -> Coverage:
        found = self._covered.get(entry.cookie, Coverage(OPEN))
        if found.state == FILTERED:
            return found
        if self._has_unprivileged_filter(entry):
            return Coverage(FILTERED, note="without privilege")
        if _is_loopback(entry):
            return found._replace(state=LOOPBACK, note="")
        if self.is_ephemeral(entry):
            return found._replace(state=EPHEMERAL, note="")
        return found


def _rank(coverage: Coverage) -> int:
    return STATES.index(coverage.state)
