"""Whom the plain section denies by name stays denied on the ports that have sections of their own."""

from __future__ import annotations

from collections.abc import Iterator

from ..addresses.prefixes import BITS, from_code
from .model import ALLOW, DENY, EVERYONE, NOT_LISTED, TRUST, Addresses, Policy
from .ranges import Blocks


def _denials(plain: Policy) -> list[Addresses]:
    """Deny=any names nobody. It only closes the ports that have no section."""
    trusted = {version: Blocks(plain.addresses, TRUST, version) for version in BITS}
    found = []
    for entry in (each for each in plain.addresses if each.listing == DENY):
        codes = {
            version: [code for code in entry.codes[version] if code != EVERYONE and not blocks.around(code)]
            for version, blocks in trusted.items()
        }
        found += [entry._replace(codes=codes, is_inherited=True)] if any(codes.values()) else []
    return found


def _exceptions(plain: Policy, denials: list[Addresses], section: Policy) -> Iterator[Addresses]:
    """What the plain section exempts from its denials is judged by the section's own rules alone."""
    for version in BITS:
        exempt = [code for each in plain.addresses if each.listing != DENY for code in each.codes[version]]
        denied = Blocks(denials if exempt else [], DENY, version)
        by_listing = sorted(section.addresses, key=lambda each: each.listing) if denied else []
        own = {code: each for each in by_listing for code in each.codes[version]}
        deciding: dict[tuple[int, str], list[int]] = {}
        for prefix in (from_code(version, code) for code in exempt if denied.around(code)):
            around = (own.get(prefix.widened(length).code) for length in range(prefix.length, -1, -1))
            entry = next(filter(None, around), None)
            deciding.setdefault(entry[:2] if entry else (NOT_LISTED, ""), []).append(prefix.code)
        for (listing, rule), codes in deciding.items():
            yield Addresses(listing, rule, {4: [], 6: [], version: codes}, is_inherited=True)


def pass_on_denials(plain: Policy) -> None:
    """The longest prefix decides as ever, but on a tie the section's own Allow= wins."""
    denials = _denials(plain) if plain.sections else []
    for section in (each for each in plain.sections if denials and (each.dry_run or not plain.dry_run)):
        allowed = [each.codes for each in section.addresses if each.listing == ALLOW]
        ties = {version: {code for codes in allowed for code in codes[version]} for version in BITS}
        inherited = [
            each._replace(codes={v: [code for code in each.codes[v] if code not in ties[v]] for v in BITS})
            for each in denials
        ]
        section.addresses += [*inherited, *_exceptions(plain, inherited, section)]
