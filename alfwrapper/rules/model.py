"""The rules of one filter, as plain data."""

from __future__ import annotations

from enum import Enum, IntEnum, IntFlag
from typing import TYPE_CHECKING, Callable, NamedTuple

from ..errors import Error
from ..parsing.values import SECOND, Knock, Rate

if TYPE_CHECKING:
    from ..knock.keys import Key
    from ..lists import AddressList

NOT_LISTED, ALLOW, DENY = range(3)


class Place(IntFlag):
    """Where a rule can be enforced."""

    SOCKET = 1
    XDP = 2


class Privilege(IntEnum):
    """What a rule needs. Each level includes those before it."""

    NONE = 0
    BROKER = 1
    BPF = 2
    NET_ADMIN = 3


class Reads(Enum):
    """What must be known to judge by a rule."""

    ADDRESS = "only the source address"
    INTERFACE = "the ingress interface"
    PORT = "the destination port"
    TIMING = "how often the source has sent"
    PACKET = "the packet itself"


class Setting(NamedTuple):
    """One flag, or one line of a file."""

    key: str
    value: str
    place: str  # FILE:LINE, or nothing for a flag.
    folder: str  # What a relative path starts from.


class Rule(NamedTuple):
    """A row of the rules table. A trait that is left out is the most demanding one, so that it fails closed."""

    key: str
    flag: str
    value: str  # What --help calls it. Empty for a switch.
    help: str
    apply: Callable[[Policy, Setting], object]  # Puts a setting into a policy. It may return a note for the summary.
    places: Place = Place(0)
    privilege: Privilege = Privilege.NET_ADMIN
    reads: Reads = Reads.PACKET
    only_admits: bool = False  # It never drops a packet that the address rules let in.
    kind: str = ""  # If its code is compiled in only when it is used: the name of that part, and of its Policy field.
    keeper: bool = False
    broker_bit: int | None = None  # Its kind's bit in a request. Without one, the broker does not load it.
    is_knock: bool = False
    is_path: bool = False
    secret: bool = False
    requires: tuple[str, ...] = ()  # It does nothing without one of these keys.

    @property
    def is_condition(self) -> bool:
        """Whether it can drop a packet that the source address alone would let in."""
        return self.reads != Reads.ADDRESS and not self.only_admits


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
        self.rules: dict[str, Rule] = {}  # Those in use, by key.
        self.quoted: dict[str, str] = {}  # For each key in use, its first rule, without secrets.
        self.summary: list[str] = []  # Every rule, without secrets.
        self.warnings: list[str] = []

    def refuse(self, is_refused: Callable[[Rule], bool], why: str) -> None:
        """Raise an error that quotes the first such rule, if one is in use."""
        for key, rule in self.rules.items():
            if is_refused(rule):
                raise Error(f"{self.quoted[key]}: {why}")

    @property
    def kinds(self) -> list[str]:
        return sorted({rule.kind for rule in self.rules.values() if rule.kind})

    @property
    def knocks(self) -> bool:
        return any(rule.is_knock for rule in self.rules.values())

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
