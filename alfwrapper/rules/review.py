"""Rules that are valid, and probably not what was meant."""

from __future__ import annotations

from collections.abc import Iterator

from ..parsing import prefixes
from .model import DENY, Policy


def surprises(policy: Policy) -> Iterator[str]:
    """Public feeds often list private space as bogons, which cuts off the office too."""
    for entry in policy.addresses:
        if policy.knocks and entry.listing != DENY and any(0 in codes for codes in entry.codes.values()):
            yield f"{entry.rule}: whoever is allowed needs no knock, and this allows everyone; narrow it"
        if entry.listing != DENY or entry.file is None:
            continue
        for word, name in (("private", "private"), ("localhost", "loopback")):
            for block in prefixes.named(word):
                low, high = block.code, block.last << 8 | 0xFF
                around = {block.widened(length).code for length in range(block.length)}
                code = next((c for c in entry.codes[block.version] if low <= c <= high or c in around), None)
                if code is not None:
                    prefix = prefixes.Prefix(block.version, code >> 8, code & 0xFF)
                    place = f"{entry.path}:{entry.file.line_of(prefix)}"
                    yield f"{place}: {prefix} denies {name} addresses; allow those that you need with a longer prefix"
                    break
