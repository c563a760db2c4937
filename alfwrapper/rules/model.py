"""The rules of one filter, as plain data."""

from __future__ import annotations

from enum import Enum, IntEnum, IntFlag
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ..addresses.values import SECOND, Knock, Rate
from ..errors import Error

if TYPE_CHECKING:
    from ..addresses.ports import Ports
    from ..addresses.prefixes import Prefix
    from ..addresses.sets import AddressSet
    from ..knock.keys import Key
    from .files import FileReader

NOT_LISTED, ALLOW, DENY, TRUST = range(4)
EVERYONE = 0  # The code of /0.
MAX_SECTIONS = 32  # With the plain one.


class Place(IntFlag):
    """Where a rule can be enforced."""

    SOCKET = 1
    XDP = 2
    CGROUP = 4
    MACHINE = 8  # Only there. The machine also takes the incoming rules of a cgroup.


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
    ports: str = ""  # Those that its section names.

    @property
    def is_gap(self) -> bool:
        """A section's header, which has no key, or an empty value in a file."""
        return bool(self.place) and not self.value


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
    is_outgoing: bool = False
    is_knock: bool = False
    is_path: bool = False
    secret: bool = False
    requires: tuple[str, ...] = ()  # It does nothing without one of these keys.

    @property
    def is_condition(self) -> bool:
        """Whether it can drop a packet that the source address alone would let in."""
        return self.reads != Reads.ADDRESS and not self.only_admits


class Addresses(NamedTuple):
    """The prefixes that one rule lists: its own, or those of one file or set."""

    listing: int
    rule: str
    codes: dict[int, list[int]]
    locate: Callable[[Prefix], str] | None = None  # For a file or a set: where it lists a prefix.
    ports: Ports | None = None  # For an outgoing rule: the destination ports, if not all.
    is_inherited: bool = False  # See rules/inheritance.py.

    @property
    def size(self) -> int:
        return sum(map(len, self.codes.values()))


class Policy:
    """The plain section, which also holds the sections for ports. Each of those is a Policy too."""

    def __init__(self, xdp: bool, files: FileReader, machine: bool = False) -> None:
        self.xdp, self.files, self.machine = xdp, files, machine
        self.ports: Ports | None = None
        self.sections: list[Policy] = []
        self.addresses: list[Addresses] = []
        self.outgoing: list[Addresses] = []
        self.trusted_interfaces: list[str] = []
        self.interfaces: list[str] = []
        self.macs: list[bytes] = []
        self.source_ports: list[Knock] = []
        self.sequence: list[Knock] = []
        self.keys: list[Key] = []
        self.knock_open = 30 * SECOND
        self.knock_timeout = 10 * SECOND
        self.knock_skew = 120 * SECOND
        self.knock_wide = self.discovery = False
        self.rate: Rate | None = None
        self.flow_rate: Rate | None = None
        self.filter = ""
        self.sets: list[tuple[str, str, str, str]] = []  # Map, key, value, and the rule to quote.
        self.denied_ports: list[tuple[range, str]] = []  # Slots, and the rule to quote.
        self.dry_run = self.outgoing_dry_run = False
        self.log: bool | None = None  # With None, a section does as the plain one does.
        self.reject: bool | None = None
        self.entries = 0  # The prefixes of all sections.
        self.settings: list[Setting] = []
        self.slots: set[int] | None = None  # The ports that the rules are for, if those are known and fixed.
        self.rules: dict[str, Rule] = {}  # Those in use, by key.
        self.quoted: dict[str, str] = {}  # For each key in use, its first rule, without secrets.
        self.summary: list[str] = []  # Every rule, without secrets.
        self.warnings: list[str] = []
        self.doubts: list[str] = []  # Causes for refusing these rules, unless they were in force before.
        self.descriptions: list[str] = []  # How each list and set was read.
        self.address_sets: dict[str, AddressSet] = {}
        self.flattened: dict[int, Any] = {}  # See ranges.of().

    def add_section(self, ports: Ports) -> Policy:
        section = Policy(self.xdp, self.files, self.machine)
        section.ports, section.warnings, section.doubts = ports, self.warnings, self.doubts
        section.descriptions, section.address_sets = self.descriptions, self.address_sets
        self.sections.append(section)
        return section

    @property
    def parts(self) -> list[Policy]:
        return [self, *self.sections]

    def section(self, slot: int | None) -> Policy:
        """The one that holds for a port."""
        return next(
            (each for each in self.sections if slot is not None and each.ports and each.ports.covers(slot)), self
        )

    def logs(self, part: Policy) -> bool:
        return bool(self.log if part.log is None else part.log)

    def rejects(self, part: Policy) -> bool:
        return bool(self.reject if part.reject is None else part.reject)

    def uses(self, is_wanted: Callable[[Rule], bool]) -> bool:
        """Whether any section has such a rule."""
        return any(is_wanted(rule) for part in self.parts for rule in part.rules.values())

    def refuse(self, is_refused: Callable[[Rule], bool], why: str) -> None:
        """Raise an error that quotes the first such rule, if one is in use."""
        for part in self.parts:
            for key, rule in part.rules.items():
                if is_refused(rule):
                    raise Error(f"{part.quoted[key]}: {why}")

    @property
    def kinds(self) -> list[str]:
        """The machine may have to look up what another filter's TrustInterface= says."""
        found = {rule.kind for part in self.parts for rule in part.rules.values() if rule.kind}
        return sorted(found | {"machine", "trusted_interfaces"} if self.machine else found)

    @property
    def knocks(self) -> bool:
        return any(rule.is_knock for rule in self.rules.values())

    @property
    def closed(self) -> bool:
        """Whether an address that nothing lists is dropped."""
        admits_some = self.knocks or any(entry.listing == ALLOW for entry in self.addresses)
        return self.machine or (admits_some and not self.xdp)

    @property
    def outgoing_closed(self) -> bool:
        return any(entry.listing == ALLOW for entry in self.outgoing)

    @property
    def filters_incoming(self) -> bool:
        """Whether this section has any rule for what comes in."""
        return bool(self.addresses or self.trusted_interfaces) or self.can_drop

    @property
    def can_drop(self) -> bool:
        has_condition = any(rule.is_condition for rule in self.rules.values())
        return has_condition or self.closed or any(entry.listing != TRUST for entry in self.addresses)

    @property
    def denies_any(self) -> bool:
        denied = [entry.codes for entry in self.addresses if entry.listing == DENY]
        return all(any(EVERYONE in codes[version] for codes in denied) for version in (4, 6))

    def says_everyone(self, version: int) -> Addresses | None:
        """The rule that admits a whole address family in so many words, and not through a list or a set."""
        said = (each for each in self.addresses if each.listing != DENY and not each.locate)
        return next((each for each in said if EVERYONE in each.codes[version]), None)

    @property
    def drops_strangers(self) -> bool:
        return self.closed or (not self.xdp and self.denies_any)

    @property
    def admits_only_some(self) -> bool:
        """Unlike drops_strangers, this is false with Allow=any."""
        return self.drops_strangers and not any(map(self.says_everyone, (4, 6)))
