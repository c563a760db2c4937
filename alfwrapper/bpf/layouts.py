"""Everything that the stock filters and Python must agree on, defined once. The C side is generated from it.

Running filters outlive an upgrade, so a field is never moved or removed. New ones go at the end of a struct,
and zero must mean that the feature is not in use.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int64 as s64
from ctypes import c_uint8 as u8
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from functools import cache
from typing import Any

from ..addresses import ports, values
from ..addresses.prefixes import BITS, Prefix
from ..knock import token
from ..rules import model

FORMAT = 1
PAGE = 65536
SECTION_SIZE = 1024
FIRST = bytes(4)  # The key of an array's only element.
FOREVER = 2**64 - 1
MAX_LIVE, MAX_NESTING = 65536, 8
MAX_OPENINGS, BY_COOKIE = 65536, 1 << 63  # See filters/stock/openings.h.
NO_PORTS, SOME_PORTS, ALL_PORTS = range(3)
ALTNAMES = 5  # Of each interface.
KNOCK_TCP, KNOCK_UDP = 1 << 16, 2 << 16
FIRST_EPHEMERAL_PORT = 32768  # Servers use the ports below it.
SLOTS, CROWDED = 16, 0xFF  # See filters/stock/buckets.h.

# The kernel keeps 15 characters of a name, and the owner takes 11. So each map and program has a short code.
CODES = {
    "label": "labe", "rules": "rule", "table": "tabl", "live": "live", "any_live": "any_", "ports": "port",
    "counters": "coun", "watch": "watc", "events": "even", "links": "link", "grants": "gran", "steps": "step",
    "rates": "rate", "clock": "cloc", "seen": "seen", "spent": "spen", "scratch": "scra", "keeper": "keep",
    "sockets": "sock", "altnames": "altn",
    "cgroup": "cgro", "cgroup_part": "cgpa", "exempt": "exem", "flows": "flow", "peers": "peer", "refusals": "refu",
    "histories": "hist", "open_flows": "opfl", "held": "held", "wanted": "want",
    "rejections": "reje",
    "own_types": "otyp", "own_sets": "oset", "pause": "paus",
    "tcp": "tcp", "udp": "udp", "tokens": "toke", "sequence": "sequ", "xdp": "xdp", "anchor": "anch",
    "ingress": "ingr", "send4": "snd4", "send6": "snd6", "connect4": "con4", "connect6": "con6",
    "egress": "egre", "options": "opts", "bind4": "bnd4", "bind6": "bnd6",
    "home": "home", "openings": "open", "open_slots": "opsl", "trusting": "trus", "bridges": "brid", "tunnels": "tunn",
    "hearing": "hear", "tallies": "tall", "no_tally": "nota",
    "create": "crea", "bound4": "bou4", "bound6": "bou6", "lookup": "look", "learn": "lear",
}  # fmt: skip
ROLES = {code: role for role, code in CODES.items()}
assert len(ROLES) == len(CODES) and max(map(len, ROLES)) <= 4

# Running filters count by these numbers, so a new reason goes at the end. The first two are passes.
REASONS = (
    "passed", "unparsed", "interface", "mac", "denied", "unlisted", "rate", "filter", "port", "malformed",
    "knock", "granted", "unknown_key", "forged", "wrong_port", "clock_skew", "before_start", "replayed",
    "sent", "refused",
)  # fmt: skip
OUTGOING = ("sent", "refused")

_CONSTANTS = {
    **{f"ALF_R_{reason.upper()}": number for number, reason in enumerate(REASONS)},
    "ALF_REASONS": len(REASONS),
    "ALF_NOT_LISTED": model.NOT_LISTED,
    "ALF_ALLOW": model.ALLOW,
    "ALF_DENY": model.DENY,
    "ALF_TRUST": model.TRUST,
    "ALF_SECTION_SIZE": SECTION_SIZE,
    "ALF_MAX_SECTIONS": model.MAX_SECTIONS,
    "ALF_UDP": ports.UDP,
    "ALF_FIRST_EPHEMERAL_PORT": FIRST_EPHEMERAL_PORT,
    "ALF_PAGE": PAGE,
    "ALF_SLOTS": SLOTS,
    "ALF_CROWDED": CROWDED,
    "ALF_MAX_LIVE": MAX_LIVE,
    "ALF_MAX_NESTING": MAX_NESTING,
    "ALF_ALTNAMES": ALTNAMES,
    "ALF_MAX_STRAYS": values.MAX_STRAYS,
    "ALF_KNOCK_TCP": KNOCK_TCP,
    "ALF_KNOCK_UDP": KNOCK_UDP,
    "ALF_MAX_OPENINGS": MAX_OPENINGS,
    "ALF_BY_COOKIE": BY_COOKIE,
    "ALF_SOME_PORTS": SOME_PORTS,
    "ALF_ALL_PORTS": ALL_PORTS,
}
_STRUCTS: dict[Any, str] = {}


def _struct(name: str, /, **fields: Any) -> Any:
    """A ctypes structure, which the C knows as `struct alf_NAME`."""
    made = type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    _STRUCTS[made] = f"alf_{name}"
    return made


# alfwrapper.h is public and declares this one itself. The generated header checks that the two agree.
Address = _struct("address", version=u64, half=u64 * 2)

# The table. Fields that end in _at are offsets into it.
Ranges = _struct("ranges", base=u64, shift=u32, inner=u32, buckets_at=u32, spills_at=u32)
Spill = _struct(
    "spill",
    first_and_tag=u32,  # Where it is, counted in starts. The tag of a crowded bucket is CROWDED.
    count=u32,  # In IPv6, 0 without a spill. In IPv4 this is the second slot, unless the bucket is crowded.
)
Set = _struct("set", values_at=u32, count=u32, first=u64)  # Most sets have only their first member.
Sequence = _struct(
    "sequence",
    id=u64,
    count=u32,
    multiplier=u32,  # It gives each port of the sequence a slot of its own.
    slot=u32 * 64,  # The port, then 8 bits for its place.
)
Rules = _struct(
    "rules",
    metadata_at=u32, metadata_size=u32,
    dry_run=u8, closed=u8, wide=u8,
    outgoing_differs=u8,  # The outgoing rules are a dry run and the plain section is none, or the reverse.
    ports_at=u32,
    v4=Ranges, v6=Ranges,
    interfaces=Set, macs=Set, grantors=Set,
    keys_at=u64, open_ns=u64, timeout_ns=u64, skew_ms=u64, rate_interval_ns=u64, rate_period_ns=u64,
    source_ports=Sequence, sequence=Sequence,
    zero=u64,  # A zero that the verifier cannot know.
    details_at=u32, details_size=u32,
    trusted_interfaces=Set,
    section=u32,  # Its own number. The header of section N is at N * SECTION_SIZE.
    sections_at=u32,  # A section's number for each slot.
    sequence_section=u8,  # The one that has Knock=.
    rejects=u8,  # 0.2.0 reads this as the high byte of the field above, and ignores it.
    flow_rate_at=u16,  # A Pace in the first page.
    destination_ports_at=u32,  # For each slot, which of the Destinations holds.
    destinations_at=u32,
    outgoing_closed=u16,
    discovery=u16,  # Only in the machine's table, which no program of 0.2.0 reads.
    names_at=u32, names_mask=u32,  # Buckets of Names, picked by a name's low bits.
)  # fmt: skip
assert ctypes.sizeof(Rules) <= 768, "the data of a table starts here, and its place is part of a socket's mark"
Pace = _struct("pace", interval_ns=u64, period_ns=u64)
Names = _struct("names", name=u64 * 4)  # The hashes of interface names, each XORed with its set's values_at.
Destinations = _struct("destinations", v4=Ranges, v6=Ranges, unused=u64 * 2)

# An LPM trie takes 32 bits of length, and then matches the rest. So `head` is the version, above 32 plus the length.
PrefixKey = _struct("prefix", head=u64, half=u64 * 2)
Entry = _struct("entry", allow_until=u64, deny_until=u64, length=u64)
PortEntry = _struct("port_entry", allow_until=u64, deny_until=u64)
Grant = _struct("grant", until=u64, grantor=u64)  # The grantor is the id of a key or of a sequence.
Event = _struct("event", source=Address, ifindex=u64, grantor=u64, clock_ahead_ms=s64, reason=u64, time=u64)
# The upper half of `reason` is the packet's slot, because a field of its own would not fit on a cgroup's stack.
# For a refused destination, `source` is that destination and `grantor` its slot.
Watch = _struct(
    "watch",
    until=u64,  # Each reader keeps pushing it ahead, so events stop however the last one ends.
    second=u64, sent=u64, left_out=u64,
    logger_pid=u64, logger_birth=u64, logger_table=u64, logger_since=u64,  # See enforce/keeper/logger.py.
)  # fmt: skip
Rejection = _struct("rejection", protocol=u64, ifindex=u64, cookie=u64, network=u64 * 5, transport=u64)
Clock = _struct("clock", started_ns=u64, tai_ahead_ms=s64, last_skew_ms=s64)
_WORDS = {1: u8, 2: u16, 4: u32, 8: u64}
_struct("token", **{name: _WORDS[width] * n if n > 1 else _WORDS[width] for name, (width, n) in token.FIELDS.items()})
# On a cgroup. The other end of a datagram: `head` is the version, above our port and then theirs.
Peer = _struct("peer", head=u64, half=u64 * 2)
# Stamps of filters/stock/peers.h. clients.h and requests.h beside it say what they mean.
Cell = _struct("cell", heard=u16, kept=u16)
Asking = _struct("asking", ever=u16, widely=u16)
Peers = _struct(
    "peers",
    attached_ns=u64,  # 0 once the sockets that are older than the filter have settled.
    jiffy_ns=u64,
    older_ports=u64 * (ports.UDP // 64),  # The ports on which those serve, as bits.
    asked=u16 * 4096, asking=Asking * 65536,
    **dict.fromkeys(("by_our_port", "by_network", "by_their_port", "by_address", "by_peer"), Cell * 65536),
)  # fmt: skip
_CONSTANTS["ALF_PEERS_SIZE"] = ctypes.sizeof(Peers)
Held = _struct("held", port=u8 * 65536)  # The UDP ports on which the keeper hears tokens.
Claim = _struct("claim", cookie=u64, port=u64)  # A socket of the service is binding one of them.
Destination = _struct("destination", address=Address, slot=u64)
# The slots that a filter leaves alone, as bits. With `refuse`, everything on the other slots is dropped.
Exempt = _struct("exempt", refuse=u64, word=u64 * (ports.SLOTS // 64))
Tag = _struct("tag", half=u64 * 2)
Spent = _struct("spent", tag=Tag, time_ms=u64)

# On the machine. Its network namespace, by the cookie and by the kernel's pointer.
Home = _struct("home", cookie=u64, pointer=u64)
Opening = _struct("opening", filter=u32, extent=u16, only_root=u16)  # `filter` is the id of a label.
_struct("slots", bits=u8 * (ports.SLOTS // 8))
# By port and then by family, the low half of a cookie: of the kernel's latest socket, and of one that has closed.
Tunnels = _struct("tunnels", bound=u32 * (2 * 65536), gone=u32 * (2 * 65536))
_CONSTANTS["ALF_TUNNELS_SIZE"] = ctypes.sizeof(Tunnels)
TallyKey = _struct("tally_key", cgroup=u64, slot=u64)
Tally = _struct("tally", packets=u64, has_more=u64, source=Address * 4)

# A reload sets `paused` while it changes the entries of Set=, whose digest this holds.
Pause = _struct("pause", paused=u64, digest=u8 * 16)


def _declaration(name: str, kind: Any) -> str:
    if issubclass(kind, ctypes.Array):
        return _declaration(f"{name}[{kind._length_}]", kind._type_)
    if kind in _STRUCTS:
        return f"struct {_STRUCTS[kind]} {name};"
    return f"{'s' if kind._type_.islower() else 'u'}{8 * ctypes.sizeof(kind)} {name};"


@cache
def c_header() -> str:
    """The text of "layouts.h"."""
    lines = [
        "#pragma once",
        *(f"#define {name} {value}{'ULL' if value >> 32 else ''}" for name, value in _CONSTANTS.items()),
    ]
    for kind, name in _STRUCTS.items():
        if kind is not Address:
            lines.append(f"struct {name} {{ {' '.join(_declaration(*field) for field in kind._fields_)} }};")
        lines.append(f'_Static_assert(sizeof(struct {name}) == {ctypes.sizeof(kind)}, "{name}");')
    return "\n".join(lines)


def halves(prefix: Prefix) -> Any:
    return (u64 * 2).from_buffer_copy(prefix.packed.ljust(16, b"\0"))


def _address(version: int, half: Any) -> Prefix:
    """Root reads maps that other users wrote, so any version is taken."""
    version = 4 if version == 4 else 6
    return Prefix(version, int.from_bytes(bytes(half)[: BITS[version] // 8], "big"), BITS[version])


def address_of(address: Any) -> Prefix:
    return _address(address.version, address.half)


def prefix_key(prefix: Prefix) -> bytes:
    return bytes(PrefixKey(head=prefix.version << 32 | 32 + prefix.length, half=halves(prefix)))


def prefix_of(key: bytes) -> Prefix:
    fields = PrefixKey.from_buffer_copy(key)
    address = _address(fields.head >> 32, fields.half)
    return address.widened(min(max((fields.head & 0xFF) - 32, 0), address.length))
