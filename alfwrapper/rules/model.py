"""The rules of one filter, as plain data."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..parsing.values import SECOND, Knock, Rate

if TYPE_CHECKING:
    from ..knock.keys import Key
    from ..lists import AddressList

NOT_LISTED, ALLOW, DENY = range(3)

# The kinds of rule that are compiled in only when they are used, with their keys.
KINDS = {
    "interfaces": "Interface",
    "macs": "MAC",
    "source_ports": "KnockSourcePorts",
    "sequence": "Knock",
    "keys": "KnockKeyFile",
    "rate": "Rate",
}


class Setting(NamedTuple):
    """One flag, or one line of a file."""

    key: str
    value: str
    place: str  # FILE:LINE, or nothing for a flag.
    folder: str  # What a relative path starts from.


class Addresses(NamedTuple):
    """What one Allow, Deny, AllowFile or DenyFile lists."""

    listing: int
    rule: str
    codes: dict[int, list[int]]
    file: AddressList | None = None
    path: str = ""


class Policy:
    def __init__(self, xdp: bool = False) -> None:
        self.xdp = xdp
        self.addresses: list[Addresses] = []
        self.interfaces: list[str] = []
        self.macs: list[bytes] = []
        self.source_ports: list[Knock] = []
        self.sequence: list[Knock] = []
        self.keys: list[Key] = []
        self.knock_open = 30 * SECOND
        self.knock_timeout = 10 * SECOND
        self.knock_skew = 120 * SECOND
        self.knock_wide = False
        self.rate: Rate | None = None
        self.filter = ""
        self.sets: list[tuple[str, str, str, str]] = []  # Map, key, value, and the rule to quote.
        self.ports: list[tuple[range, str]] = []  # Slots, and the rule to quote.
        self.dry_run = False
        self.quoted: dict[str, str] = {}  # For each key in use, its first rule, without secrets.
        self.summary: list[str] = []  # Every rule, without secrets.
        self.warnings: list[str] = []

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in KINDS if getattr(self, kind)]

    @property
    def knocks(self) -> bool:
        return bool(self.source_ports or self.sequence or self.keys)

    @property
    def closed(self) -> bool:
        """Whether an address that nothing lists is dropped."""
        return not self.xdp and (self.knocks or any(entry.listing == ALLOW for entry in self.addresses))

    @property
    def denies_any(self) -> bool:
        denied = [entry.codes for entry in self.addresses if entry.listing == DENY]
        return all(any(0 in codes[version] for codes in denied) for version in (4, 6))  # 0 is the code of /0.

    @property
    def shut(self) -> bool:
        """Whether a stranger is dropped."""
        return self.closed or (not self.xdp and self.denies_any)

    @property
    def entries(self) -> int:
        return sum(len(codes) for entry in self.addresses for codes in entry.codes.values())
