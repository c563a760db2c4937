"""Asks a loaded program for its verdict, without sending anything."""

import struct

from alfwrapper.bpf.loader import Loader, variants_for
from alfwrapper.enforce import metadata
from alfwrapper.systemd.origin import Origin

LOADER = Loader(0)


def frame(source):
    """A UDP datagram in an Ethernet frame, from a Prefix of full length."""
    udp = struct.pack(">4H", 1000, 2000, 8, 0)
    if source.version == 4:
        return bytes(12) + b"\x08\x00" + struct.pack(">BxH4xBB2x4s4x", 0x45, 28, 64, 17, source.packed) + udp
    return bytes(12) + b"\x86\xdd" + struct.pack(">IHBB16s16x", 6 << 28, 8, 17, 64, source.packed) + udp


def load(flags, sockets, loader=LOADER):
    """With no sockets, the XDP program."""
    origin = Origin(flags, xdp=not sockets)
    policy = origin.read(earlier=origin.settings())  # So that drawn rules need not say what they leave open.
    image = metadata.image(policy, origin, "")
    loaded = loader.create("test", policy.kinds, variants_for(sockets) or ["xdp"], sockets, image.pages)
    image.write(loaded["table"])
    return policy, loaded
