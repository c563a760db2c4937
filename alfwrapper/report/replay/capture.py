"""The frames of a pcap or pcapng file, read with dpkt."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from ...addresses.values import SECOND
from ...errors import Error
from ...files import shipped

_PCAPNG = b"\x0a\x0d\x0d\x0a"
_MAX_BLOCK = 16 << 20
_MAX_TIME = 2**32 * SECOND


class Frame(NamedTuple):
    time: int  # Nanoseconds since 1970.
    link_type: int
    data: bytes


class _Interface(NamedTuple):
    link_type: int
    ticks_per_second: int
    offset_seconds: int


def import_dpkt() -> Any:
    return shipped.import_optional("dpkt", "python3-dpkt")


def _read(file: BinaryIO, size: int) -> bytes:
    """A size from a damaged file is not believed, since Python would set that much memory aside."""
    if not 0 <= size <= _MAX_BLOCK or len(data := file.read(size)) < size:
        raise ValueError
    return data


def _pcap(dpkt: Any, file: BinaryIO) -> Iterator[Frame]:
    """dpkt's own reader believes every size, and takes a packet that is cut off for a whole one."""
    pcap, head = dpkt.pcap, _read(file, 24)
    record = pcap.MAGIC_TO_PKT_HDR[pcap.FileHdr(head).magic]
    header = (pcap.LEFileHdr if head[0] != 0xA1 else pcap.FileHdr)(head)
    tick = 1 if header.magic == pcap.TCPDUMP_MAGIC_NANO else 1000
    while head := file.read(record.__hdr_len__):
        packet = record(head)
        # The upper bits of the link type say whether frames end with a checksum.
        yield Frame(
            packet.tv_sec * SECOND + packet.tv_usec * tick, header.linktype & 0xFFFF, _read(file, packet.caplen)
        )


def _interface(pcapng: Any, block: Any, order: str) -> _Interface:
    options = {option.code: option.data for option in block.opts}
    resolution = options.get(pcapng.PCAPNG_OPT_IF_TSRESOL, b"\6")[0]
    (offset,) = struct.unpack(f"{order}q", options.get(pcapng.PCAPNG_OPT_IF_TSOFFSET, bytes(8)))
    return _Interface(block.linktype, (2 if resolution & 0x80 else 10) ** (resolution & 0x7F), offset)


def _pcapng(dpkt: Any, file: BinaryIO) -> Iterator[Frame]:
    """dpkt's own reader would give every packet the link type of the first interface."""
    pcapng, order, time = dpkt.pcapng, "<", 0
    interfaces: list[_Interface] = []
    while head := file.read(12):
        if head.startswith(_PCAPNG):
            order, interfaces = ">" if head[8:9] == b"\x1a" else "<", []
        kind, size = struct.unpack_from(f"{order}II", head)
        data = head + _read(file, size - 12)
        suffix = "LE" if order == "<" else ""
        if kind == pcapng.PCAPNG_BT_IDB:
            interfaces.append(_interface(pcapng, getattr(pcapng, f"InterfaceDescriptionBlock{suffix}")(data), order))
        elif kind in (pcapng.PCAPNG_BT_EPB, pcapng.PCAPNG_BT_PB):
            name = "EnhancedPacketBlock" if kind == pcapng.PCAPNG_BT_EPB else "PacketBlock"
            block = getattr(pcapng, name + suffix)(data)
            link_type, ticks, offset = interfaces[block.iface_id]
            time = (block.ts_high << 32 | block.ts_low) * SECOND // ticks + offset * SECOND
            yield Frame(time, link_type, block.pkt_data)
        elif kind == pcapng.PCAPNG_BT_SPB:  # It has no time of its own.
            yield Frame(time, interfaces[0].link_type, data[12:-4])


def frames(path: str) -> Iterator[Frame]:
    dpkt, count = import_dpkt(), 0
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise Error(f"{path}: not a regular file; save the capture with `tcpdump -w FILE` first")
    with open(path, "rb") as file:
        magic = file.peek(4)[:4]
        if magic != _PCAPNG and int.from_bytes(magic, "big") not in dpkt.pcap.MAGIC_TO_PKT_HDR:
            raise Error(f"{path}: this is not a pcap or pcapng file; make one with `tcpdump -w FILE`")
        try:
            for frame in (_pcapng if magic == _PCAPNG else _pcap)(dpkt, file):
                if not 0 <= frame.time < _MAX_TIME:
                    raise ValueError
                count += 1
                yield frame
        except (dpkt.Error, struct.error, ValueError, IndexError):
            if not count:
                raise Error(f"{path}: the file is damaged or cut off before its first packet; capture again") from None
            fix = f"keep the good part with `tcpdump -r FILE -c {count} -w NEW`"
            raise Error(f"{path}: the file is damaged or cut off after packet {count}; {fix}") from None
