"""What is kept in a filter's table for people, and for `reload`."""

from __future__ import annotations

from typing import NamedTuple

from ..bpf.image import TableImage, TableReader, sequence_id
from ..bpf.kernel_filter import KernelFilter
from ..errors import Error
from ..rules.model import Policy
from ..rules.ranges import LATER_RULE
from ..rules.verdict import RuleFacts
from ..systemd.origin import Origin


class Metadata(NamedTuple):
    origin: Origin  # Holds secrets, so it is never shown.
    unit: str
    outline: RuleFacts
    summary: list[str]
    address_rules: list[str]  # By the number in a range's tag.
    port_rules: list[tuple[int, int, str]]
    grantors: dict[str, str]
    wide: bool
    shut: bool

    def grantor(self, number: int) -> str | None:
        return self.grantors.get(str(number))


def image(policy: Policy, origin: Origin, unit: str) -> TableImage:
    grantors = {key.id: f"key {key.name}" for key in policy.keys}
    for kind, name in (("sequence", "sequence"), ("source_ports", "source ports")):
        if getattr(policy, kind):
            grantors[sequence_id(policy, kind)] = name
    notes = Metadata(
        origin,
        unit,
        RuleFacts.of(policy),
        policy.summary,
        [entry.rule for entry in policy.addresses[:LATER_RULE]],
        [(slots.start, slots.stop, rule) for slots, rule in policy.ports],
        {str(number): name for number, name in grantors.items()},
        policy.knock_wide,
        policy.shut,
    )
    return TableImage(policy, notes._asdict())


def read(loaded: KernelFilter) -> Metadata:
    """Root reads what other users wrote, so nothing is taken on trust."""
    loaded.require_known_format()
    try:
        raw = Metadata(**TableReader(loaded["table"]).metadata())
        closed, knocks, dry_run, interfaces, quoted = raw.outline
        return Metadata(
            Origin(*raw.origin),
            str(raw.unit),
            RuleFacts(bool(closed), bool(knocks), bool(dry_run), list(map(str, interfaces)), _texts(quoted)),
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
