"""The table of rules: each one's key, flag, parser, help and traits. Everything else is derived from it."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any, Callable

from ..addresses import prefixes, values
from ..addresses.ports import Ports
from .files import require_verdict
from .model import ALLOW, DENY, TRUST, Addresses, Place, Policy, Privilege, Reads, Rule, Setting

if TYPE_CHECKING:
    from ..addresses.sets import AddressSet

Apply = Callable[[Policy, Setting], object]
PORT_WORD = r"(?i)(?<![^\s,])ports?(?![^\s,])"  # In an outgoing rule, it stands between the addresses and the ports.


def path_of(setting: Setting) -> str:
    if "\0" in setting.value:
        raise ValueError("a path cannot hold a NUL byte")
    return os.path.join(setting.folder, setting.value)


def _address_set(policy: Policy, name: str, listing: int) -> AddressSet:
    if name not in policy.address_sets:
        found = policy.address_sets[name] = policy.files.read_set(name, listing == DENY)
        policy.warnings += found.warnings
        policy.doubts += found.doubts
        policy.descriptions += found.description
    for verdict, source in policy.address_sets[name].verdicts.items():
        require_verdict(f"@{name}: {source}", verdict, listing == DENY)
    return policy.address_sets[name]


def _listed(policy: Policy, setting: Setting, text: str, listing: int) -> list[Addresses]:
    """The prefixes in a text, and then those of each @SET in it."""
    rule, words, found = quote(setting), values.words(text), []
    if not all(word.startswith("@") for word in words):
        own = prefixes.parse_prefixes(
            re.sub(r"""(?<![^\s,])["']?@[^\s,]*""", ",", text),
            lambda warning: policy.warnings.append(f"{rule}: {warning}"),
            lambda doubt: policy.doubts.append(f"{rule}: {doubt}"),
        )
        found.append(Addresses(listing, rule, prefixes.codes_of(own)))
    for word in words:
        if word.startswith("@"):
            members = _address_set(policy, word[1:], listing)
            codes = members.codes_to_deny if listing == DENY else members.codes
            found.append(Addresses(listing, rule if len(words) == 1 else f"{rule}, in {word}", codes, members.locate))
    return found


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"


def _note(found: list[Addresses]) -> str:
    has_set = any(entry.locate for entry in found)
    return _count(sum(entry.size for entry in found)) if has_set else ""


def _addresses(listing: int) -> Apply:
    def apply(policy: Policy, setting: Setting) -> str:
        policy.addresses += (found := _listed(policy, setting, setting.value, listing))
        return _note(found)

    return apply


def _destinations(listing: int) -> Apply:
    def apply(policy: Policy, setting: Setting) -> str:
        text, *ports = re.split(PORT_WORD, setting.value, maxsplit=1)
        has_port = any(
            word.isdigit() or "]:" in word or word.count(":") == 1 for word in text.replace(",", " ").split()
        )
        if has_port or not all(part.strip(", \t") for part in (text, *ports)):
            raise ValueError("write PREFIXES or PREFIXES port PORTS, like `10.1.0.5 port 5432` or `any port 443`")
        found, chosen = _listed(policy, setting, text, listing), Ports.parse(ports[0]) if ports else None
        policy.outgoing += [entry._replace(ports=chosen) for entry in found]
        return _note(found)

    return apply


def _address_file(listing: int) -> Apply:
    def apply(policy: Policy, setting: Setting) -> str:
        path = path_of(setting)
        found = policy.files.read_list(path, prefixes.MAX_ENTRIES, listing == DENY)
        policy.warnings += found.warnings
        policy.descriptions.append(f"{path}: {found.description}")
        policy.addresses.append(
            Addresses(listing, quote(setting), found.codes, lambda prefix: f"{path}:{found.line_of(prefix)}")
        )
        return _count(len(found))

    return apply


def _each(field: str, parse: Callable[[str], object]) -> Apply:
    def apply(policy: Policy, setting: Setting) -> None:
        listed = getattr(policy, field)
        listed += map(parse, values.words(setting.value))
        if len(listed) > values.MAX_SET:
            raise ValueError(f"at most {values.MAX_SET} can be listed")

    return apply


def _last(field: str, parse: Callable[[str], object]) -> Apply:
    return lambda policy, setting: setattr(policy, field, parse(setting.value))


def _only(field: str, parse: Callable[[Setting], object]) -> Apply:
    def apply(policy: Policy, setting: Setting) -> None:
        if getattr(policy, field):
            raise ValueError(f"there can be only one; remove the other, or clear it with an empty {setting.key}=")
        setattr(policy, field, parse(setting))

    return apply


def _skew(text: str) -> int:
    if (skew := values.duration(text)) > 3600 * values.SECOND:
        raise ValueError("clocks may differ by 1h at most")
    return skew


def _dry_run(policy: Policy, setting: Setting) -> None:
    value = setting.value.lower()
    if value not in (*values.YES, *values.NO, "incoming", "outgoing") or (policy.ports and value == "outgoing"):
        raise ValueError("write yes or no; in the section without ports, you can also write incoming or outgoing")
    policy.dry_run, policy.outgoing_dry_run = value in (*values.YES, "incoming"), value in (*values.YES, "outgoing")


def _key(policy: Policy, setting: Setting) -> str:
    key = policy.files.read_key(path_of(setting))
    if key is None:  # The port stays closed to those who have not knocked.
        return "left out"
    for other in policy.keys:
        if key.id == other.id or key.name == other.name:
            raise ValueError(f"{other.name} has the same secret or name; give each person a key of their own")
    if len(policy.keys) == values.MAX_SET - 2:
        raise ValueError(f"at most {len(policy.keys)} keys can be listed")
    policy.keys.append(key)
    return f"key {key.name}"


def _set(policy: Policy, setting: Setting) -> str:
    fields = [field.strip() for field in setting.value.split(",")]
    if len(fields) != 3 or not all(fields):
        raise ValueError("write MAP,KEY,VALUE")
    policy.sets.append((fields[0], fields[1], fields[2], quote(setting, reveal=True)))
    return f"map {fields[0]}"


def _ports(policy: Policy, setting: Setting) -> None:
    policy.denied_ports += [
        (slots, quote(setting)) for word in values.words(setting.value) for slots in values.port_range(word)
    ]


_SERVICE, _XDP = Place.SOCKET | Place.CGROUP, Place.XDP
_ANY_KNOCK = ("Knock", "KnockSourcePorts", "KnockKeyFile")
# Traits that several rules share.
_ADDRESS_RULE: dict[str, Any] = {"places": _SERVICE | _XDP, "privilege": Privilege.NONE, "reads": Reads.ADDRESS}
_KNOCK: dict[str, Any] = {"places": _SERVICE, "only_admits": True, "is_knock": True}
_KNOCK_SETTING: dict[str, Any] = {"places": _SERVICE, "privilege": Privilege.NONE, "reads": Reads.ADDRESS}
_OUTGOING: dict[str, Any] = {
    "places": Place.CGROUP, "privilege": Privilege.BROKER, "reads": Reads.ADDRESS, "kind": "outgoing", "broker_bit": 7,
    "is_outgoing": True,
}  # fmt: skip

# fmt: off
RULES = {rule.key: rule for rule in (
    Rule("Allow", "--allow", "PREFIXES", "let in addresses, prefixes, @SETS, or " + ", ".join(prefixes.NAMED),
         _addresses(ALLOW), **_ADDRESS_RULE),
    Rule("Deny", "--deny", "PREFIXES", "keep out addresses, prefixes, @SETS, or the same words",
         _addresses(DENY), **_ADDRESS_RULE),
    Rule("AllowFile", "--allow-file", "FILE", "let in what a list file names",
         _address_file(ALLOW), **_ADDRESS_RULE, is_path=True),
    Rule("DenyFile", "--deny-file", "FILE", "keep out what a list file names",
         _address_file(DENY), **_ADDRESS_RULE, is_path=True),
    Rule("Trust", "--trust", "PREFIXES", "always let these in, whatever the other stock rules say",
         _addresses(TRUST), **_ADDRESS_RULE, only_admits=True, kind="trust"),
    Rule("TrustInterface", "--trust-interface", "NAMES", "always let in what arrives on these interfaces",
         _each("trusted_interfaces", values.interface), _SERVICE, Privilege.BROKER, Reads.INTERFACE,
         only_admits=True, kind="trusted_interfaces", keeper=True, broker_bit=6),
    Rule("Interface", "--interface", "NAMES", "require one of these ingress interfaces",
         _each("interfaces", values.interface),
         _SERVICE, Privilege.BROKER, Reads.INTERFACE, kind="interfaces", keeper=True, broker_bit=0),
    Rule("MAC", "--mac", "ADDRESSES", "require one of these source MAC addresses",
         _each("macs", values.mac),
         _SERVICE, Privilege.BROKER, Reads.PACKET, kind="macs", broker_bit=1),
    Rule("Knock", "--knock", "PORTS", "admit clients that first knock on these ports in order, like 7000,9000:udp",
         _only("sequence", lambda setting: values.sequence(setting.value)),
         **_KNOCK, privilege=Privilege.NET_ADMIN, kind="sequence", keeper=True, secret=True),
    Rule("KnockSourcePorts", "--knock-source-ports", "PORTS",
         "admit clients that first knock on the service's port from these source ports, in order",
         _only("source_ports", lambda setting: values.source_ports(setting.value)),
         **_KNOCK, privilege=Privilege.BROKER, kind="source_ports", broker_bit=2, secret=True),
    Rule("KnockKeyFile", "--knock-key", "FILE",
         "admit clients whose knock is signed with this key; repeat it for more people",
         _key, **_KNOCK, privilege=Privilege.BROKER, kind="keys", keeper=True, broker_bit=3, is_path=True),
    Rule("KnockOpen", "--knock-open", "TIME", "how long a grant lasts (30s)",
         _last("knock_open", values.duration), **_KNOCK_SETTING, requires=_ANY_KNOCK),
    Rule("KnockTimeout", "--knock-timeout", "TIME", "how long a sequence may take (10s)",
         _last("knock_timeout", values.duration), **_KNOCK_SETTING, requires=("Knock", "KnockSourcePorts")),
    Rule("KnockSkew", "--knock-skew", "TIME", "how far a signing client's clock may be off (2min)",
         _last("knock_skew", _skew), **_KNOCK_SETTING, requires=("KnockKeyFile",)),
    Rule("KnockWide", "--knock-wide", "", "grant the client's whole /24 or /64, for carrier NAT",
         _last("knock_wide", values.boolean), **_KNOCK_SETTING, requires=_ANY_KNOCK),
    Rule("Rate", "--rate", "N/TIME", "limit new connections or datagrams per source, like 10/s or 5/min",
         _last("rate", values.rate),
         _SERVICE, Privilege.BROKER, Reads.TIMING, kind="rate", broker_bit=4),
    Rule("FlowRate", "--flow-rate", "N/TIME", "limit new connections and UDP flows per source, not their packets",
         _last("flow_rate", values.rate),
         _SERVICE, Privilege.BROKER, Reads.TIMING, kind="flow_rate", broker_bit=8),
    Rule("ConnectAllow", "--connect-allow", "DESTINATIONS",
         "let the service connect and send only to these: PREFIXES, or PREFIXES port PORTS",
         _destinations(ALLOW), **_OUTGOING),
    Rule("ConnectDeny", "--connect-deny", "DESTINATIONS", "keep the service from connecting or sending to these",
         _destinations(DENY), **_OUTGOING),
    Rule("Filter", "--filter", "FILE", "run your own C filter last, on every packet",
         _only("filter", path_of),
         Place.SOCKET, Privilege.BPF, Reads.PACKET, is_path=True),
    Rule("Set", "--set", "MAP,KEY,VALUE", "put an entry into a map of your own filter",
         _set, Place.SOCKET, Privilege.NONE, Reads.ADDRESS, secret=True, requires=("Filter",)),
    Rule("DenyPort", "--deny-port", "PORTS", "XDP only: drop destination ports, like 23 or 6000-6063:tcp",
         _ports, _XDP, Privilege.NET_ADMIN, Reads.PORT),
    Rule("Discovery", "--discovery", "", "machine only: admit mDNS, LLMNR and SSDP from the local link",
         _last("discovery", values.boolean), Place.MACHINE, Privilege.NET_ADMIN, Reads.PORT, only_admits=True),
    Rule("Log", "--log", "", "write drops to the journal, at a limited rate",
         _last("log", values.boolean), _SERVICE | _XDP, Privilege.BROKER, Reads.ADDRESS),
    Rule("Reject", "--reject", "", "answer a denied client as a closed port does, instead of with silence",
         _last("reject", values.boolean), _SERVICE, Privilege.BPF, Reads.ADDRESS, kind="reject", keeper=True),
    Rule("DryRun", "--dry-run", "", "count what would be dropped, and pass it",
         _dry_run, _SERVICE | _XDP, Privilege.BROKER, Reads.ADDRESS),
)}
# fmt: on

# No key sets this, but having sections for ports has the traits of a rule.
SECTIONS = Rule(
    "sections", "--port", "PORTS", "the rules hold for these ports only, like 8080 or 9090:udp", lambda *_: None,
    _SERVICE, Privilege.BROKER, Reads.ADDRESS, kind="sections", broker_bit=5,
)  # fmt: skip

KINDS = {rule.kind: rule for rule in (*RULES.values(), SECTIONS) if rule.kind}
BUILT_IN_KINDS = ("trust",)  # Every filter has these.
KEEPER_KINDS = {kind for kind, rule in KINDS.items() if rule.keeper}


def quote(setting: Setting, reveal: bool = False) -> str:
    """A rule as its author wrote it, and where."""
    rule = RULES[setting.key]
    value = setting.value if reveal or not rule.secret else "(hidden)"
    value = value if len(value) <= 200 else value[:200] + "..."
    if setting.place:
        return f"{setting.place}: {rule.key}={value}"
    return f"{rule.flag} {value}".strip() if rule.value else rule.flag
