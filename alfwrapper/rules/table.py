"""The table of rules: each one's key, flag, parser and help."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Callable, NamedTuple

from ..errors import Error
from ..parsing import prefixes, values
from .model import ALLOW, DENY, Addresses, Policy, Setting

# Puts a setting into a policy. It may give a note for the summary.
Apply = Callable[[Policy, Setting], object]


class Rule(NamedTuple):
    key: str
    flag: str
    value: str  # Empty for a switch.
    help: str
    apply: Apply
    sockets: bool = True
    xdp: bool = False
    secret: bool = False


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
        held = getattr(policy, field)
        held += map(parse, values.words(setting.value))
        if len(held) > values.MAX_SET:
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


# fmt: off
RULES = {rule.key: rule for rule in (
    Rule("Allow", "--allow", "PREFIXES", "let in addresses, prefixes, or " + ", ".join(prefixes.NAMED),
         _addresses(ALLOW), xdp=True),
    Rule("Deny", "--deny", "PREFIXES", "keep out addresses, prefixes, or the same words", _addresses(DENY), xdp=True),
    Rule("AllowFile", "--allow-file", "FILE", "let in what a list file names", _address_file(ALLOW), xdp=True),
    Rule("DenyFile", "--deny-file", "FILE", "keep out what a list file names", _address_file(DENY), xdp=True),
    Rule("Interface", "--interface", "NAMES", "require one of these ingress interfaces",
         _each("interfaces", values.interface)),
    Rule("MAC", "--mac", "ADDRESSES", "require one of these source MAC addresses", _each("macs", values.mac)),
    Rule("Knock", "--knock", "PORTS", "open to a sequence of destination ports, like 7000,9000:udp,8000",
         _only("sequence", lambda setting: values.sequence(setting.value)), secret=True),
    Rule("KnockSourcePorts", "--knock-source-ports", "PORTS",
         "open to a sequence of source ports, knocked on the service's own port",
         _only("source_ports", lambda setting: values.source_ports(setting.value)), secret=True),
    Rule("KnockKeyFile", "--knock-key", "FILE", "open to knocks signed with this key; repeat it for more people", _key),
    Rule("KnockOpen", "--knock-open", "TIME", "how long a grant lasts (30s)", _last("knock_open", values.duration)),
    Rule("KnockTimeout", "--knock-timeout", "TIME", "how long a sequence may take (10s)",
         _last("knock_timeout", values.duration)),
    Rule("KnockSkew", "--knock-skew", "TIME", "how far a signing client's clock may be off (2min)",
         _last("knock_skew", _skew)),
    Rule("KnockWide", "--knock-wide", "", "grant the client's whole /24 or /64, for carrier NAT",
         _last("knock_wide", values.boolean)),
    Rule("Rate", "--rate", "N/TIME", "limit new connections or datagrams per source, like 10/s or 5/min",
         _last("rate", values.rate)),
    Rule("Filter", "--filter", "FILE", "run your own C filter last, on every packet", _only("filter", path_of)),
    Rule("Set", "--set", "MAP,KEY,VALUE", "put an entry into a map of your own filter", _set, secret=True),
    Rule("DenyPort", "--deny-port", "PORTS", "XDP only: drop destination ports, like 23 or 6000-6063:tcp", _ports,
         sockets=False, xdp=True),
    Rule("DryRun", "--dry-run", "", "count what would be dropped, and pass it", _last("dry_run", values.boolean),
         xdp=True),
)}
# fmt: on

_ANY_KNOCK = ("Knock", "KnockSourcePorts", "KnockKeyFile")
_NEEDS = {
    "KnockOpen": _ANY_KNOCK,
    "KnockWide": _ANY_KNOCK,
    "KnockTimeout": ("Knock", "KnockSourcePorts"),
    "KnockSkew": ("KnockKeyFile",),
    "Set": ("Filter",),
}
PATHS = ("AllowFile", "DenyFile", "KnockKeyFile", "Filter")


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
            if not (rule.xdp if xdp else rule.sockets):
                raise ValueError("XDP is a plain block list; put this rule on a socket" if xdp else "only XDP has this")
            if not setting.value.strip():
                raise ValueError(f"the value is empty; give {rule.value}")
            note = rule.apply(policy, setting)
        except ValueError as error:
            raise Error(f"{quote(setting, reveal=rule.key == 'Set')}: {error}") from None
        policy.quoted.setdefault(rule.key, quote(setting))
        policy.summary.append(
            f"{rule.key}={'(hidden)' if rule.secret else setting.value}" + (f" ({note})" if note else "")
        )
    for key, needed in _NEEDS.items():
        if key in policy.quoted and not any(other in policy.quoted for other in needed):
            wanted = " or ".join(f"{other}= ({RULES[other].flag})" for other in needed)
            raise Error(f"{policy.quoted[key]}: this does nothing without {wanted}")
    if policy.knocks and policy.denies_any:
        knock = next(policy.quoted[key] for key in _ANY_KNOCK if key in policy.quoted)
        raise Error(f"{knock}: a denied address cannot knock, and all are denied; remove Deny=any")
    if not policy.quoted.keys() - {"DryRun"}:
        raise Error(no_rules)
    if xdp and not policy.ports and not any(entry.listing == DENY for entry in policy.addresses):
        policy.warnings.append("nothing is denied yet: in XDP, Allow= only makes exceptions")
    return policy
