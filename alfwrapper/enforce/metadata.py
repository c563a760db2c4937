"""What is kept in a filter's table for people, and for `reload`.

It is two JSON documents. The first never changes its fields, because a socket's mark is a digest of it.
The second, the details, has a version of its own.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ..addresses.ports import UDP, Ports
from ..bpf.image import TableImage, TableReader, sequence_id
from ..bpf.kernel_filter import KernelFilter
from ..errors import Error
from ..rules.model import Policy
from ..rules.ranges import LATER_RULE
from ..rules.reading import Reading
from ..rules.table import KEEPER_KINDS, RULES
from ..rules.verdict import RuleFacts
from ..systemd.origin import RULES_STAMP, Origin, confirmed_path

_DETAILS_VERSION = 2
_DETAILS = ("sections", "outgoing_rules", "sets", "stamps", "problems", "reading", "lists", "outgoing_dry_run")
_MAX_KEPT_ENTRIES = 20_000


class Section(NamedTuple):
    ports: Ports | None  # None for the plain section.
    facts: RuleFacts
    address_rules: list[str]  # By the number in a range's tag.
    grantors: dict[str, str]  # The name of each key and sequence, by its id.
    wide: bool
    filters_incoming: bool
    has_keys: bool


class Metadata(NamedTuple):
    origin: Origin  # Holds secrets, so it is never shown.
    unit: str
    summary: list[str]
    sections: list[Section]  # The plain one is first.
    port_rules: list[tuple[int, int, str]]
    outgoing_rules: list[str]  # By the number in a range's tag.
    sets: list[str]  # The names of those that the rules use.
    stamps: dict[str, Any]  # See rules.files.FileReader, as for `problems`.
    problems: list[str]
    replaced: dict[str, int]  # For each filter that was to get this table, by name: the id of its table until then.
    newly_filtered: list[str]  # The units of those among them that had no table until then.
    reading: Reading  # Holds secrets too. It is empty if version 1 of the details is all there is.
    lists: dict[str, dict[str, list[int]]]  # See _short_lists().
    outgoing_dry_run: bool

    @property
    def plain(self) -> RuleFacts:
        """The facts of the plain section."""
        return self.sections[0].facts

    @property
    def rule_keys(self) -> set[str]:
        """Those that any section uses."""
        return {key for each in self.sections for key in each.facts.quoted}

    @property
    def keeper_kinds(self) -> set[str]:
        return KEEPER_KINDS & {RULES[key].kind for key in self.rule_keys if key in RULES}

    @property
    def token_ports(self) -> Ports:
        """The TCP ports whose rules have keys."""
        named = (span for each in self.sections if each.ports for span in each.ports.spans)
        edges = sorted({1, UDP}.union(*named))
        spans = (range(start, stop) for start, stop in zip(edges, edges[1:]) if stop <= UDP)
        return Ports.of(span for span in spans if self.section(span.start).has_keys)

    @property
    def dry_run(self) -> bool:
        """Whether any section is one, or the outgoing rules are."""
        is_outgoing_one = self.outgoing_dry_run and bool(self.outgoing_rules)
        return is_outgoing_one or any(each.facts.dry_run for each in self.sections)

    def section_number(self, slot: int | None) -> int:
        for number, each in enumerate(self.sections):
            if slot is not None and each.ports and each.ports.covers(slot):
                return number
        return 0

    def section(self, slot: int | None) -> Section:
        return self.sections[self.section_number(slot)]

    def grantor(self, number: int, wide: bool | None = None) -> str | None:
        """Its name, or None if no section honours such a grant."""
        sections = (each for each in self.sections if wide in (None, each.wide))
        return next(filter(None, (each.grantors.get(str(number)) for each in sections)), None)


def _section(part: Policy) -> Section:
    grantors = {str(key.id): f"key {key.name}" for key in part.keys}
    for kind, name in (("sequence", "sequence"), ("source_ports", "source ports")):
        if getattr(part, kind):
            grantors[str(sequence_id(part, kind))] = name
    rules = [entry.rule for entry in part.addresses[:LATER_RULE]]
    has_keys = "KnockKeyFile" in part.rules
    return Section(part.ports, RuleFacts.of(part), rules, grantors, part.knock_wide, part.filters_incoming, has_keys)


def _short_lists(policy: Policy) -> dict[str, Any]:
    """By identity. With these, `update` can leave a list as it was loaded after its file has changed."""
    found, room = {}, _MAX_KEPT_ENTRIES if any(each.refreshes for each in policy.address_sets.values()) else -1
    for identity, entries in policy.files.used.items():
        if len(entries) <= room:
            found[repr(identity)], room = entries.codes, room - len(entries)
    return found


def of(policy: Policy, origin: Origin, unit: str) -> Metadata:
    return Metadata(
        origin=origin,
        unit=unit,
        summary=policy.summary,
        sections=list(map(_section, policy.parts)),
        port_rules=[(slots.start, slots.stop, rule) for slots, rule in policy.denied_ports],
        outgoing_rules=[entry.rule for entry in policy.outgoing[:LATER_RULE]],
        sets=list(policy.address_sets),
        stamps=policy.files.stamps,
        problems=policy.files.problems,
        replaced={},
        newly_filtered=[],
        reading=Reading.of(policy),
        lists=_short_lists(policy),
        outgoing_dry_run=policy.outgoing_dry_run,
    )


def image(policy: Policy, origin: Origin, unit: str) -> TableImage:
    known = of(policy, origin, unit)
    plain = known.sections[0]
    first = {
        "origin": origin,
        "unit": unit,
        "outline": plain.facts[:5],
        "summary": known.summary,
        "address_rules": plain.address_rules,
        "port_rules": known.port_rules,
        "grantors": plain.grantors,
        "wide": plain.wide,
        "shut": policy.drops_strangers,
    }
    details = {field: getattr(known, field) for field in _DETAILS}
    return TableImage(policy, first, {"version": _DETAILS_VERSION, **details, "filters": {}})


def add_filter(table: TableImage, name: str, unit: str, replaced: int) -> None:
    """Several filters can share a table, and each has a unit of its own."""
    table.details["filters"][name] = unit, replaced


def _texts(items: Any) -> list[str]:
    return list(map(str, items))


def _text_values(mapping: Any) -> dict[str, str]:
    return {key: str(value) for key, value in mapping.items()}


def _read_section(ports: Any, facts: Any, rules: Any, grantors: Any, *switches: Any) -> Section:
    closed, knocks, dry_run, interfaces, quoted, trusted = RuleFacts(*facts)
    return Section(
        Ports(tuple((int(start), int(stop)) for start, stop in ports[0])) if ports else None,
        RuleFacts(
            bool(closed), bool(knocks), bool(dry_run), _texts(interfaces), _text_values(quoted), (*_texts(trusted),)
        ),
        _texts(rules),
        _text_values(grantors),
        *map(bool, switches),
    )


def _with_present_paths(details: Any) -> Any:
    """Confirming a trial moves its files and leaves the table alone, so the places of its rules are corrected here."""
    for path in details["stamps"].get(RULES_STAMP) or ():
        if moved := confirmed_path(path):
            details = json.loads(json.dumps(details).replace(json.dumps(path)[1:-1], json.dumps(moved)[1:-1]))
    return details


def read(loaded: KernelFilter) -> Metadata:
    """Root reads what other users wrote, so nothing is taken on trust."""
    loaded.require_known_format()
    try:
        first, details = TableReader(loaded["table"]).metadata()
        if details["version"] > _DETAILS_VERSION:
            raise Error(f"{loaded.label.name} has rules from a later alfwrapper; it still filters; restart it")
        details = details if loaded.owner else _with_present_paths(details)
        filters = details.get("filters", {})
        return Metadata(
            origin=Origin(*first["origin"]),
            unit=str(filters[loaded.label.name][0] if loaded.label.name in filters else first["unit"]),
            summary=_texts(first["summary"]),
            sections=[_read_section(*fields) for fields in details["sections"] or [()]],
            port_rules=[(int(start), int(stop), str(rule)) for start, stop, rule in first["port_rules"]],
            outgoing_rules=_texts(details["outgoing_rules"]),
            sets=_texts(details["sets"]),
            stamps=dict(details["stamps"]),
            problems=_texts(details["problems"]),
            replaced={name: int(table) for name, (_, table) in filters.items()},
            newly_filtered=[str(unit) for unit, table in filters.values() if not table],
            reading=Reading.from_json(*details.get("reading", ())),
            lists=dict(details.get("lists", {})),
            outgoing_dry_run=bool(details.get("outgoing_dry_run", first["outline"][2])),
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise Error(f"{loaded.label.name}: its table is missing or damaged; restart it") from None
