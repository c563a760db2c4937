"""The table of rules: each one's key, flag, parser, help and traits. Everything else is derived from it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Callable

from ..errors import Error
from ..parsing import prefixes, values
from .model import ALLOW, DENY, Addresses, Place, Policy, Privilege, Reads, Rule, Setting

Apply = Callable[[Policy, Setting], object]


def path_of(setting: Setting) -> str:
    if "\0" in setting.value:
        raise ValueError("a path cannot hold a NUL byte")
    return os.path.join(setting.folder, setting.value)


def _addresses(listing: int) -> Apply:
    def apply(policy: Policy, setting: Setting) -> None:
        rule = quote(setting)
        found = prefixes.parse_prefixes(setting.value, lambda text: policy.warnings.append(f"{rule}: {text}"))
        codes = {version: [p.code for p in found if p.version == version] for version in prefixes.BITS}
        policy.addresses.append(Addresses(listing, rule, codes))

    return apply


def _address_file(listing: int) -> Apply:
    def apply(policy: Policy, setting: Setting) -> str:
        from ..lists import read_list

        path = path_of(setting)
        found = read_list(path, prefixes.MAX_ENTRIES - policy.entries)
        policy.warnings += found.warnings
        policy.addresses.append(Addresses(listing, quote(setting), found.codes, found, path))
        return f"{len(found)} {'entry' if len(found) == 1 else 'entries'}"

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


def _key(policy: Policy, setting: Setting) -> str:
    from ..knock import keys

    key = keys.read(path_of(setting))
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
    policy.ports += [
        (slots, quote(setting)) for word in values.words(setting.value) for slots in values.port_range(word)
    ]


_SOCKET, _XDP = Place.SOCKET, Place.XDP
_ANY_KNOCK = ("Knock", "KnockSourcePorts", "KnockKeyFile")
# Traits that several rules share.
_ADDRESS_RULE: dict[str, Any] = {"places": _SOCKET | _XDP, "privilege": Privilege.NONE, "reads": Reads.ADDRESS}
_KNOCK: dict[str, Any] = {"places": _SOCKET, "only_admits": True, "is_knock": True}
_KNOCK_SETTING: dict[str, Any] = {"places": _SOCKET, "privilege": Privilege.NONE, "reads": Reads.ADDRESS}

# fmt: off
RULES = {rule.key: rule for rule in (
    Rule("Allow", "--allow", "PREFIXES", "let in addresses, prefixes, or " + ", ".join(prefixes.NAMED),
         _addresses(ALLOW), **_ADDRESS_RULE),
    Rule("Deny", "--deny", "PREFIXES", "keep out addresses, prefixes, or the same words",
         _addresses(DENY), **_ADDRESS_RULE),
    Rule("AllowFile", "--allow-file", "FILE", "let in what a list file names",
         _address_file(ALLOW), **_ADDRESS_RULE, is_path=True),
    Rule("DenyFile", "--deny-file", "FILE", "keep out what a list file names",
         _address_file(DENY), **_ADDRESS_RULE, is_path=True),
    Rule("Interface", "--interface", "NAMES", "require one of these ingress interfaces",
         _each("interfaces", values.interface),
         _SOCKET, Privilege.BROKER, Reads.INTERFACE, kind="interfaces", keeper=True, broker_bit=0),
    Rule("MAC", "--mac", "ADDRESSES", "require one of these source MAC addresses",
         _each("macs", values.mac),
         _SOCKET, Privilege.BROKER, Reads.PACKET, kind="macs", broker_bit=1),
    Rule("Knock", "--knock", "PORTS", "open to a sequence of destination ports, like 7000,9000:udp,8000",
         _only("sequence", lambda setting: values.sequence(setting.value)),
         **_KNOCK, privilege=Privilege.NET_ADMIN, kind="sequence", keeper=True, secret=True),
    Rule("KnockSourcePorts", "--knock-source-ports", "PORTS",
         "open to a sequence of source ports, knocked on the service's own port",
         _only("source_ports", lambda setting: values.source_ports(setting.value)),
         **_KNOCK, privilege=Privilege.BROKER, kind="source_ports", broker_bit=2, secret=True),
    Rule("KnockKeyFile", "--knock-key", "FILE", "open to knocks signed with this key; repeat it for more people",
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
         _SOCKET, Privilege.BROKER, Reads.TIMING, kind="rate", broker_bit=4),
    Rule("Filter", "--filter", "FILE", "run your own C filter last, on every packet",
         _only("filter", path_of),
         _SOCKET, Privilege.BPF, Reads.PACKET, is_path=True),
    Rule("Set", "--set", "MAP,KEY,VALUE", "put an entry into a map of your own filter",
         _set, _SOCKET, Privilege.NONE, Reads.ADDRESS, secret=True, requires=("Filter",)),
    Rule("DenyPort", "--deny-port", "PORTS", "XDP only: drop destination ports, like 23 or 6000-6063:tcp",
         _ports, _XDP, Privilege.NET_ADMIN, Reads.PORT),
    Rule("DryRun", "--dry-run", "", "count what would be dropped, and pass it",
         _last("dry_run", values.boolean), _SOCKET | _XDP, Privilege.BROKER, Reads.ADDRESS),
)}
# fmt: on

KINDS = {rule.kind: rule for rule in RULES.values() if rule.kind}
KEEPER_KINDS = {kind for kind, rule in KINDS.items() if rule.keeper}


def quote(setting: Setting, reveal: bool = False) -> str:
    """A rule as its author wrote it, and where."""
    rule = RULES[setting.key]
    value = setting.value if reveal or not rule.secret else "(hidden)"
    value = value if len(value) <= 200 else value[:200] + "..."
    if setting.place:
        return f"{setting.place}: {rule.key}={value}"
    return f"{rule.flag} {value}".strip() if rule.value else rule.flag


def build(settings: Iterable[Setting], xdp: bool, no_rules: str) -> Policy:
    """`no_rules` is the message for settings that would filter nothing."""
    policy = Policy(xdp)
    for setting in settings:
        rule = RULES[setting.key]
        try:
            if not rule.places & (_XDP if xdp else _SOCKET):
                raise ValueError("XDP is a plain block list; put this rule on a socket" if xdp else "only XDP has this")
            if not setting.value.strip():
                raise ValueError(f"the value is empty; give {rule.value}")
            note = rule.apply(policy, setting)
        except ValueError as error:
            raise Error(f"{quote(setting, reveal=rule.key == 'Set')}: {error}") from None
        policy.rules[rule.key] = rule
        policy.quoted.setdefault(rule.key, quote(setting))
        policy.summary.append(
            f"{rule.key}={'(hidden)' if rule.secret else setting.value}" + (f" ({note})" if note else "")
        )
    for key, rule in policy.rules.items():
        if rule.requires and policy.rules.keys().isdisjoint(rule.requires):
            wanted = " or ".join(f"{other}= ({RULES[other].flag})" for other in rule.requires)
            raise Error(f"{policy.quoted[key]}: this does nothing without {wanted}")
    if policy.knocks and policy.denies_any:
        policy.refuse(lambda rule: rule.is_knock, "a denied address cannot knock, and all are denied; remove Deny=any")
    if not policy.quoted.keys() - {"DryRun"}:
        raise Error(no_rules)
    if xdp and not policy.ports and not any(entry.listing == DENY for entry in policy.addresses):
        policy.warnings.append("nothing is denied yet: in XDP, Allow= only makes exceptions")
    return policy
