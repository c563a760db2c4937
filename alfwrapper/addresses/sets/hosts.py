"""Host=: resolving a name, and how long an address stays after the name has lost it."""

from __future__ import annotations

import re
import socket
from contextlib import suppress
from typing import NamedTuple

from ...errors import Error
from ...files import shipped
from ..prefixes import FAMILY, Prefix, parse_address
from .sources import DAY, MINUTE

# Each time runs from the first lookup that missed the address, so a machine that was switched off loses nothing.
AFTER_MOVING = 10 * MINUTE
WITHOUT_ADDRESS = DAY
# It is long because the resolver may be what is broken, and whoever could repair it must be able to log in.
WITHOUT_ANSWER = 30 * DAY


class Lookup(NamedTuple):
    addresses: list[Prefix]
    unanswered: list[int]  # The IP versions about which the resolver said nothing, not even that there is no address.


def encoded(name: str) -> str:
    """Python's own codec is IDNA 2003, which turns straße.example into another owner's strasse.example."""
    if name.isascii():
        return name
    idna = shipped.import_optional("idna", "python3-idna")
    try:
        return str(idna.encode(name, uts46=True).decode())
    except UnicodeError as error:
        raise Error(f"not a valid international name: {error}; correct it, or write its xn-- form") from None


def _ask(name: str, family: int) -> tuple[str, list[Prefix]] | None:
    """The canonical name and its addresses, or None if there was no answer."""
    try:
        answers = socket.getaddrinfo(name.encode(), None, family, socket.SOCK_STREAM, flags=socket.AI_CANONNAME)
    except OSError as error:
        return ("", []) if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    addresses = [parse_address(str(answer[4][0])) for answer in answers]
    # Blocking resolvers, and dynamic DNS for a host that is offline, answer 0.0.0.0 or ::.
    return answers[0][3], [address for address in addresses if address.network]


def _is_in_hosts_file(name: str) -> bool:
    with suppress(OSError), open("/etc/hosts", errors="replace") as file:
        return name in re.sub("#.*", "", file.read()).lower().split()
    return False


def resolve(name: str) -> Lookup:
    if (both := _ask(name, socket.AF_UNSPEC)) is None:
        return Lookup([], list(FAMILY))
    canonical, addresses = both
    lookup = Lookup(addresses, [])
    # The resolver reports success when only one of its two queries worked, so a missing family is asked for again.
    for version in () if _is_in_hosts_file(name) else sorted(FAMILY.keys() - {each.version for each in addresses}):
        if (one := _ask(name, FAMILY[version])) is None:
            lookup.unanswered.append(version)
        elif one[0] == canonical:  # Otherwise a search domain led to another name.
            addresses += one[1]
    return lookup


class Addresses(NamedTuple):
    current: list[str]
    lapsed: list[str]  # The last ones of a name that no longer resolves. Deny= still has them, and nothing else does.
    leaving: dict[str, float]  # When each current address that the name has lost will go.


def follow(before: Addresses, lookup: Lookup, may_be_empty: bool, now: float) -> Addresses:
    found = set(map(str, lookup.addresses))
    after = Addresses(list(found), [], {})
    for address in {*before.current, *before.lapsed} - found:
        if parse_address(address).version in lookup.unanswered:
            stay = WITHOUT_ANSWER
        else:
            stay = AFTER_MOVING if found or may_be_empty else WITHOUT_ADDRESS
        deadline = min(now + stay, before.leaving.get(address, now + stay))
        if address in before.current and now < deadline:
            after.current.append(address)
            after.leaving[address] = deadline
        elif stay != AFTER_MOVING:
            after.lapsed.append(address)
    return after


def problem(lookup: Lookup, may_be_empty: bool) -> str:
    if lookup.unanswered:
        families = " or ".join(f"IPv{version}" for version in lookup.unanswered)
        return f"cannot resolve the name: no answer about {families}; check the resolver and the name's servers"
    return "" if lookup.addresses or may_be_empty else "cannot resolve the name: it has no address; check the name"
