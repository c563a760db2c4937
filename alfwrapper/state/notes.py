"""What is kept in a filter's table for people, and for `reload`."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import Error
from ..loading.loaded import Loaded
from ..loading.table import Image, sequence_id
from ..policy.model import Policy
from ..policy.origin import Origin
from ..policy.ranges import LATER_RULE
from ..policy.verdict import Outline


class Notes(NamedTuple):
    origin: Origin  # Holds secrets, so it is never shown.
    unit: str
    outline: Outline
    summary: list[str]
    address_rules: list[str]  # By the number in a range's tag.
    port_rules: list[tuple[int, int, str]]
    grantors: dict[str, str]
    wide: bool
    shut: bool

    def grantor(self, number: int) -> str | None:
        return self.grantors.get(str(number))


def image(policy: Policy, origin: Origin, unit: str) -> Image:
    grantors = {key.id: f"key {key.name}" for key in policy.keys}
    for kind, name in (("sequence", "sequence"), ("source_ports", "source ports")):
        if getattr(policy, kind):
            grantors[sequence_id(policy, kind)] = name
    notes = Notes(
        origin,
        unit,
        Outline.of(policy),
        policy.summary,
        [entry.rule for entry in policy.addresses[:LATER_RULE]],
        [(slots.start, slots.stop, rule) for slots, rule in policy.ports],
        {str(number): name for number, name in grantors.items()},
        policy.knock_wide,
        policy.shut,
    )
    return Image(policy, notes._asdict())


def read(loaded: Loaded) -> Notes:
    """Root reads what other users wrote, so nothing is taken on trust."""
    try:
        raw = Notes(**loaded.notes())
        closed, knocks, dry_run, interfaces, quoted = raw.outline
        return Notes(
            Origin(*raw.origin),
            str(raw.unit),
            Outline(bool(closed), bool(knocks), bool(dry_run), list(map(str, interfaces)), _texts(quoted)),
            list(map(str, raw.summary)),
            list(map(str, raw.address_rules)),
            [(int(start), int(stop), str(rule)) for start, stop, rule in raw.port_rules],
            _texts(raw.grantors),
            bool(raw.wide),
            bool(raw.shut),
        )
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise Error(f"{loaded.label.name}: its table is missing or damaged; restart it") from None


def _texts(mapping: dict[str, str]) -> dict[str, str]:
    return {key: str(value) for key, value in mapping.items()}
