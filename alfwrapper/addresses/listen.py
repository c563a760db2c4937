"""Listening addresses, as --listen and as systemd write them."""

from __future__ import annotations

from typing import NamedTuple

from ..kernel import listening
from ..kernel.sockets import Endpoint
from . import prefixes, values


class Listen(NamedTuple):
    tcp: bool
    host: str  # Empty for every address of both families.
    port: int

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.tcp, self.host or listening.any_address(), self.port)


def parse(text: str) -> Listen:
    tcp = not text.startswith("udp:")
    return parse_address(text[4:] if text.startswith(("tcp:", "udp:")) else text, tcp)


def parse_address(text: str, tcp: bool) -> Listen:
    host, colon, port = text.rpartition(":")
    if colon:
        bracketed = host.startswith("[") and host.endswith("]")
        host = host[1:-1] if bracketed else host
        try:
            if bracketed != (":" in host):
                raise ValueError
            prefixes.parse_address(host)
        except ValueError:
            raise ValueError("write 4242, 127.0.0.1:4242 or [::]:4242, with udp: in front for UDP") from None
    return Listen(tcp, host, values.port(port))


def from_unit(kind: str, text: str) -> Listen | None:
    """`kind` is Stream, Datagram and so on. None for what is not an IP socket."""
    if kind not in ("Stream", "Datagram", "SequentialPacket") or text.startswith(("/", "@", "vsock")):
        return None
    if kind == "SequentialPacket":
        raise ValueError("only TCP and UDP can be filtered")
    address, percent, zone = text.rpartition("%")
    return parse_address(address if percent and "]" not in zone else text, kind == "Stream")
