"""Rules that are valid, and probably not what was meant."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ..addresses import prefixes
from ..addresses.ports import UDP
from ..addresses.prefixes import BITS, Prefix
from . import verdict
from .model import ALLOW, DENY, TRUST, Addresses, Policy
from .ranges import Blocks

_RESOLVER_FILE = "/etc/resolv.conf"


def _is_trusted(policy: Policy, prefix: Prefix) -> bool:
    around = prefix.codes_around()
    return any(not around.isdisjoint(each.codes[prefix.version]) for each in policy.addresses if each.listing == TRUST)


def _denied_private_space(policy: Policy, entry: Addresses) -> Iterator[str]:
    """Public feeds often list private space as bogons, which cuts off the office too."""
    for word, name in (("private", "private"), ("localhost", "loopback")):
        for block in prefixes.named(word):
            low, high, around = block.code, block.last << 8 | 0xFF, block.codes_around()
            code = next((c for c in entry.codes[block.version] if low <= c <= high or c in around), None)
            if code is not None and entry.locate and not _is_trusted(policy, block):
                prefix = prefixes.from_code(block.version, code)
                if not _is_trusted(policy, prefix):
                    yield f"{entry.locate(prefix)}: {prefix} denies {name} addresses; keep those you need with Trust="
                    break


def _overridden_allows(policy: Policy, denied: Addresses, allowed: dict[int, Blocks]) -> Iterator[str]:
    """The longest prefix decides, so a list that gains your address beats your Allow=."""
    for version, blocks in allowed.items():
        for code in denied.codes[version] if blocks else ():
            if (rule := blocks.around(code)) and not _is_trusted(policy, prefix := prefixes.from_code(version, code)):
                place = denied.locate(prefix) if denied.locate else denied.rule
                yield f"{place}: {prefix} overrides part of {rule}; to let it in regardless, use Trust="
                return


def _way_to(policy: Policy, servers: list[Prefix]) -> str:
    """The first ConnectAllow= refuses whatever is not listed, and it loses a tie with a ConnectDeny=."""
    denied = (each for each in policy.outgoing if each.listing == DENY)
    for entry in (each for each in denied if any(server.code in each.codes[server.version] for server in servers)):
        return f"if it looks up names, take that address out of {entry.rule}"
    line = f"ConnectAllow={' '.join(map(str, servers))} port 53"
    return f"if it looks up names, add {line}{'' if policy.outgoing_closed else ' and ConnectAllow=any'}"


def _resolvers() -> list[Prefix]:
    servers = []
    with suppress(OSError), open(_RESOLVER_FILE, errors="replace") as file:
        for row in map(str.split, file):
            with suppress(ValueError):
                servers += [prefixes.parse_address(text) for text in row[1:2] if row[0] == "nameserver"]
    return servers or [prefixes.parse_address("127.0.0.1")]  # The C library's default.


def _lost_trust(policy: Policy) -> Iterator[str]:
    for key in ("Trust", "TrustInterface"):
        for section in policy.sections if key in policy.quoted else ():
            if section.can_drop and key not in section.quoted:
                yield f"{policy.quoted[key]} does not hold on port {section.ports}; if it should, repeat it there"


def surprises(policy: Policy) -> Iterator[str]:
    yield from _lost_trust(policy)
    for part in policy.parts:
        denied = [entry for entry in part.addresses if entry.listing == DENY and entry.locate]
        allowed = {version: Blocks(part.addresses if denied else [], ALLOW, version) for version in BITS}
        for entry in denied:
            yield from () if entry.is_inherited else _denied_private_space(part, entry)
            yield from _overridden_allows(part, entry, allowed)


def at_start(policy: Policy) -> Iterator[str]:
    """What is quick enough to check at every start."""
    servers = _resolvers() if policy.outgoing else []
    if servers and not any(verdict.outgoing(policy, server, UDP + 53).passes for server in servers):
        yield f"these rules leave the service no way to reach this machine's DNS resolver; {_way_to(policy, servers)}"
