"""Each way to filter a service. It sets itself up in the current namespace, and gives the service's socket."""

from __future__ import annotations

import io
import socket
from contextlib import redirect_stderr
from functools import partial
from typing import Callable

from alfwrapper.control.apply import Caution
from alfwrapper.control.new_rules import set_rules
from alfwrapper.enforce.targets.base import Job, Name
from alfwrapper.enforce.targets.socket_filter import Sockets
from alfwrapper.kernel import listening
from alfwrapper.kernel.bpf import Program
from alfwrapper.kernel.sockets import SO_ATTACH_BPF, Endpoint
from alfwrapper.systemd.origin import Origin

from . import programs
from .bench import PORT, tool
from .lists import Listing

Contender = Callable[[Listing, bool], socket.socket]  # The flag is True for TCP.


def open_socket(tcp: bool, program: Program | None = None) -> socket.socket:
    sock = socket.socket(socket.AF_INET6, socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM)
    if program:
        sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_BPF, program.fd)
    sock.bind(("::", PORT))
    if tcp:
        sock.listen(socket.SOMAXCONN)
    return sock


def wrapped(flags: list[tuple[str, str]], tcp: bool) -> socket.socket:
    """What `alfwrapper run` hands to its program."""
    origin = Origin(flags)
    with redirect_stderr(io.StringIO()):  # It warns of each interface that does not exist yet.
        job = Job(origin.read(), origin)
        addresses = [Endpoint(tcp=tcp, host="::", port=PORT)]
        created = [listening.create(addresses[0], addresses)]
        set_rules(job, [Sockets(created, Name("bench"), addresses)], Caution.STARTING)
    return created[0]


def unfiltered(listing: Listing, tcp: bool) -> socket.socket:
    return open_socket(tcp)


def alfwrapper(listing: Listing, tcp: bool) -> socket.socket:
    return wrapped(listing.flags, tcp)


def alfwrapper_hardened(listing: Listing, tcp: bool) -> socket.socket:
    with programs.as_the_broker():
        return alfwrapper(listing, tcp)


def linear(listing: Listing, tcp: bool) -> socket.socket:
    return open_socket(tcp, programs.linear_subnets(listing))


def trie(listing: Listing, tcp: bool) -> socket.socket:
    return open_socket(tcp, programs.trie(listing))


def nft_set_text(listing: Listing) -> str:
    """Single addresses get the hash set, which is faster than the interval set."""
    flags = "" if listing.single_addresses else "flags interval;"
    elements, room = ",\n".join(listing.words), 2 * len(listing.words) + 2
    return f"set listed {{ type ipv{listing.version}_addr; size {room}; {flags} elements = {{ {elements} }}; }}"


def nftables(listing: Listing, tcp: bool, as_set: bool, conntrack: bool = False, early: bool = False) -> socket.socket:
    """`early` filters the whole host before routing. Otherwise only the service's packets meet the list."""
    family = "ip" if listing.version == 4 else "ip6"
    listed, others = ("accept", "drop") if listing.allow else ("drop", "accept")
    rules = [f"{family} saddr {each} {listed}" for each in (["@listed"] if as_set else listing.words)]
    first = [
        f"type filter hook {'prerouting priority raw' if early else 'input priority filter'};",
        "ct state established accept" if conntrack else "",
        "" if early else f"{'tcp' if tcp else 'udp'} dport != {PORT} accept",
    ]
    lines = [f"table {family} bench {{", nft_set_text(listing) if as_set else "", "chain service {"]
    tool("nft", "-f", "-", stdin="\n".join([*lines, *first, *rules, others, "}", "}\n"]))
    return open_socket(tcp)


def ipset_text(listing: Listing) -> str:
    """The faster type where it fits, and a table that need not grow."""
    size, family = len(listing.words), "inet" if listing.version == 4 else "inet6"
    kind = "hash:ip" if listing.single_addresses else "hash:net"
    head = f"create listed {kind} family {family} hashsize {max(1 << (size // 4).bit_length(), 1024)} maxelem {size}\n"
    return head + "".join(f"add listed {word}\n" for word in listing.words)


def xtables(listing: Listing, tcp: bool, matches: list[str], early: bool = False) -> socket.socket:
    listed, others = ("ACCEPT", "DROP") if listing.allow else ("DROP", "ACCEPT")
    table, chain = ("raw", "PREROUTING") if early else ("filter", "INPUT")
    rules = [] if early else [f"-p {'tcp' if tcp else 'udp'} ! --dport {PORT} -j ACCEPT"]
    rules += [*(f"{match} -j {listed}" for match in matches), f"-j {others}"]
    text = f"*{table}\n" + "".join(f"-A {chain} {rule}\n" for rule in rules) + "COMMIT\n"
    tool("iptables-restore" if listing.version == 4 else "ip6tables-restore", stdin=text)
    return open_socket(tcp)


def iptables(listing: Listing, tcp: bool, early: bool = False) -> socket.socket:
    return xtables(listing, tcp, [f"-s {word}" for word in listing.words], early)


def ipset(listing: Listing, tcp: bool, early: bool = False) -> socket.socket:
    tool("ipset", "restore", stdin=ipset_text(listing))
    return xtables(listing, tcp, ["-m set --match-set listed src"], early)


def tc_u32(listing: Listing, tcp: bool) -> socket.socket:
    """An IPv6 allow list on loopback's ingress."""
    add = "filter add dev lo ingress protocol ipv6 prio"
    matches = [f"sport {PORT} 0xffff", *(f"src {word}" for word in listing.words)]
    lines = ["qdisc add dev lo ingress", *(f"{add} 1 u32 match ip6 {match} classid 1:1" for match in matches)]
    # Not every kernel has `action drop`. This classic program returns TC_ACT_SHOT, and no allowed packet reaches it.
    lines.append(f'{add} 2 bpf da bytecode "1,6 0 0 2"')
    tool("tc", "-batch", "-", stdin="\n".join(lines) + "\n")
    return open_socket(tcp)


nft_rules = partial(nftables, as_set=False)
nft_set = partial(nftables, as_set=True)
nft_conntrack = partial(nftables, as_set=True, conntrack=True)
