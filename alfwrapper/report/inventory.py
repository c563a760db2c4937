"""Every listener in this network namespace: which process holds it, and what filters it."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from ..addresses import prefixes
from ..addresses.ports import UDP, Ports
from ..bpf.opened import Opened
from ..enforce import running
from ..enforce.judge import Judge
from ..enforce.keeper import record
from ..enforce.targets import machine
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..kernel import cgroups, chosen_ports, diag, netlink, sockets

FILTERED, DRY_RUN, LOOPBACK, EPHEMERAL, OPEN = "filtered", "dry run", "loopback only", "ephemeral", "open"
PUBLIC, CLOSED = "public", "closed"
STATES = (CLOSED, FILTERED, DRY_RUN, LOOPBACK, EPHEMERAL, OPEN, PUBLIC)
_V6_ONLY = 11  # INET_DIAG_SKV6ONLY
_KNOCKS = "hears signed knocks"
_TUNNEL = "no process holds it, and only the machine's filter sees the packets of a tunnel in the kernel"
_EXCEPTIONS = {
    **dict.fromkeys((UDP + 68, UDP + 546), "but for the replies of DHCP servers"),
    **dict.fromkeys((53, UDP + 53, UDP + 67, UDP + 547), "but for guests on a local bridge"),
}
# How a classic filter from enforce/targets/unprivileged.py starts: it loads the protocol, and compares it with IPv4's.
_CLASSIC_START = struct.pack("=HBBiHBBI", 0x28, 0, 0, -0x1000, 0x15, 1, 0, 0x0800)


class Coverage(NamedTuple):
    state: str
    filter: str = ""  # Its name.
    unit: str = ""  # The filter's.
    note: str = ""
    is_wide: bool = False  # The filter's rules let nearly everyone in.

    @property
    def admits_strangers(self) -> bool:
        return self.is_wide if self.state == FILTERED else self.state in (OPEN, DRY_RUN, PUBLIC)

    @property
    def rank(self) -> tuple[int, bool]:
        """A packet must pass all filters on its way, so the lowest counts."""
        return STATES.index(self.state), self.is_wide

    @property
    def hears_knocks(self) -> bool:
        return self.note == _KNOCKS


class Row(NamedTuple):
    """A listener, or a port that leads to one, as `audit` lists it."""

    address: str
    coverage: Coverage
    pid: int = 0
    process: str = ""
    unit: str = ""  # The listener's own, for when its filter has none.
    container: str = ""
    to_host: str = ""  # Where the firewall hands its packets.
    to_port: str = ""


def process_name(pid: int) -> str:
    with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return file.read().removesuffix("\n")
    return ""


def unit_of(pid: int) -> str:
    parts = reversed(cgroups.name_of(pid).split("/"))
    return next((part for part in parts if part.endswith((".service", ".scope"))), "")


def is_service_manager(pid: int) -> bool:
    """systemd holds the sockets of many units, so these are not one program's."""
    return process_name(pid) == "systemd"


def is_loopback(address: prefixes.Prefix) -> bool:
    return any(block.covers(address) for block in prefixes.named("localhost"))


def hears(entry: diag.Entry, version: int) -> bool:
    """Whether a listener is for this version of IP."""
    if entry.family == socket.AF_INET6 and not any(entry.local):
        return version == 6 or netlink.attributes(entry.attributes).get(_V6_ONLY, b"")[:1] != b"\1"
    return prefixes.from_packed(entry.local).version == version


def _is_filtered_without_privilege(sock: socket.socket) -> bool:
    """A lock alone does not show it, because some programs lock filters of their own."""
    code = (ctypes.c_uint64 * 4096)()
    count = ctypes.c_uint32(len(code))  # SO_GET_FILTER counts instructions, which Python's getsockopt() cannot do.
    get_filter = (sock.fileno(), socket.SOL_SOCKET, sockets.SO_ATTACH_FILTER, code, ctypes.byref(count))
    if not sockets.is_filtered(sock) or ctypes.CDLL(None).getsockopt(*get_filter):  # It fails for an eBPF program.
        return False
    return bytes(code).startswith(_CLASSIC_START) if count.value else sockets.is_tcp(sock)  # TCP-MD5 keys.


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
    def _holders(self) -> dict[int, dict[int, int]]:
        """For each socket's inode, its descriptor by PID. Processes that this user may not look into are left out."""
        found: dict[int, dict[int, int]] = {entry.inode: {} for entry in self.listeners}
        for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):
                for inode, fd in sockets.open_in(pid).items():
                    found.setdefault(inode, {})[pid] = fd
        return found

    def pids(self, inode: int) -> list[int]:
        return list(self._holders.get(inode, ()))

    def holder(self, inode: int) -> int:
        """The process that a socket is named after, or 0."""
        return min(self.pids(inode), key=is_service_manager, default=0)

    @cached_property
    def _by_process(self) -> dict[int, list[diag.Entry]]:
        found: dict[int, list[diag.Entry]] = {}
        for entry in self.listeners:
            for pid in self.pids(entry.inode):
                found.setdefault(pid, []).append(entry)
        return found

    def held_by(self, pid: int) -> list[diag.Entry]:
        return self._by_process.get(pid, [])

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
        return self._by_cgroup.get(cgroup, [])

    def missed(self, each: RunningFilter) -> list[diag.Entry]:
        """The sockets that a filter was made for and is not on, because `attach` was killed halfway."""
        is_half_on = not all(attachment.is_whole for attachment in each.loaded.attachments)
        return [
            entry
            for entry in each.listeners
            if (not each.loaded.fits(entry) if entry.cookie in each.loaded.label.cookies else is_half_on)
        ]

    @cached_property
    def _still_open(self) -> set[int]:
        """After the search for holders, which finds none for a socket that was closed meanwhile."""
        return {entry.cookie for entry in diag.listeners((socket.IPPROTO_UDP,))}

    def is_tunnel(self, entry: diag.Entry) -> bool:
        """WireGuard, VXLAN and their like take their packets before any filter runs. Their sockets are root's."""
        return not (entry.endpoint.tcp or entry.uid or self.pids(entry.inode)) and entry.cookie in self._still_open

    def judged(self, each: RunningFilter) -> list[diag.Entry]:
        """The sockets whose packets really pass through a filter."""
        missed, own = {entry.cookie for entry in self.missed(each)}, set(each.loaded.label.cookies)
        found = {entry.cookie: entry for entry in each.listeners if entry.cookie not in missed}
        sees_tunnels = each.loaded.is_machine and machine.watches_tunnels()
        return [entry for cookie, entry in found.items() if sees_tunnels or cookie in own or not self.is_tunnel(entry)]

    def decided(self, each: RunningFilter) -> list[diag.Entry]:
        """Those of judged() that its rules are for. The machine leaves some to other filters, but never a tunnel."""
        if not each.loaded.is_machine:
            return self.judged(each)
        opened = Opened.read(each.loaded.maps)
        return [
            entry for entry in self.judged(each) if entry.is_exposed and (self.is_tunnel(entry) or not opened.by(entry))
        ]

    def _covered_by(self, each: RunningFilter) -> Iterator[tuple[diag.Entry, Coverage]]:
        try:
            known = (judge := Judge(each.loaded)).metadata
        except Error:  # It is from another version or damaged, which is a problem of its own. It still filters.
            yield from ((entry, Coverage(FILTERED, each.name)) for entry in self.decided(each))
            return
        open_to = cache(judge.open_to_strangers)
        for entry in self.decided(each):
            section, versions = known.section(entry.slot), open_to(known.section_number(entry.slot))
            admits = entry.is_exposed and any(hears(entry, version) for version in versions)
            state = DRY_RUN if section.facts.dry_run else FILTERED
            if each.loaded.is_machine and not (section.facts.dry_run or section.facts.admits_some or admits):
                yield entry, Coverage(CLOSED, each.name, note=_EXCEPTIONS.get(entry.slot, ""))
            elif each.loaded.is_machine:
                yield entry, Coverage(state, each.name, is_wide=admits)
            elif section.filters_incoming:
                yield entry, Coverage(state, each.name, known.unit, is_wide=admits)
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
                if not earlier or coverage.hears_knocks or (coverage.rank < earlier.rank and not earlier.hears_knocks):
                    found[entry.cookie] = coverage
        return found

    def _has_unprivileged_filter(self, entry: diag.Entry) -> bool:
        for holder in self._holders.get(entry.inode, {}).items() if entry.option_memory else ():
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

    @cached_property
    def chosen_ports(self) -> set[int] | None:
        """The cookies of the UDP sockets whose program named the port, or None if that cannot be found out."""
        try:
            return chosen_ports.cookies()
        except OSError:
            return None

    def is_ephemeral(self, entry: diag.Entry) -> bool:
        """Whether it is a UDP socket on a port that the kernel picked, as a client's is."""
        picked, reserved = self._ephemeral_ports
        if entry.endpoint.tcp or entry.port not in picked or reserved.covers(entry.slot) or self.is_tunnel(entry):
            return False
        return entry.cookie not in (self.chosen_ports or ())

    def coverage(self, entry: diag.Entry) -> Coverage:
        found = self._covered.get(entry.cookie, Coverage(OPEN))
        if found.state == FILTERED or (found.state == CLOSED and not self.is_ephemeral(entry)):
            return found
        if self._has_unprivileged_filter(entry):
            return Coverage(FILTERED, note="without privilege")
        if not entry.is_exposed:
            return found._replace(state=LOOPBACK, note="")
        if self.is_ephemeral(entry):
            return found._replace(state=EPHEMERAL, note="", is_wide=False)
        return Coverage(OPEN, note=_TUNNEL) if self.is_tunnel(entry) and found.state == OPEN else found
