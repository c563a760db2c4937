"""How the rules that `protect` is given change those that it wrote before."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from ...addresses import values
from ...addresses.ports import Ports
from ...errors import Error
from ...rules import items
from ...rules.items import Item
from ...rules.model import Setting
from ...rules.table import RULES
from . import rule_text
from .rule_text import Entry, Fault

_IN, _OUT = "incoming", "outgoing"
_DENIALS = {"Allow": "Deny", "ConnectAllow": "ConnectDeny"}
MODES = ("DryRun", "Log", "Reject")  # They decide for no client, so giving them replaces no other rule.

Scope = tuple[str, str]  # A section's ports, and a direction.


class How(Enum):
    REPLACE = "replace the sections that are given"
    RESTORE = "replace all sections"
    ADD = "add"
    REMOVE = "remove"


class Edit(NamedTuple):
    how: How
    settings: list[Setting]
    ports: str = ""  # With REMOVE and no settings: the ports that lose their section.

    @property
    def rules(self) -> list[Setting]:
        return [each for each in self.settings if not each.is_gap]


def scope_of(rule: Setting | Item) -> Scope:
    """What `protect` replaces as a whole: a section's incoming rules, or the outgoing ones."""
    return rule.ports, _OUT if RULES[rule.key].is_outgoing else _IN


def _settings(entries: Iterable[Entry]) -> list[Setting]:
    return [each.setting for each in entries]


def _is_plain_dry_run(setting: Setting) -> bool:
    return setting.key == "DryRun" and not setting.ports


def _can_move(setting: Setting) -> bool:
    """Whether a section for ports can take a copy."""
    return setting.key != "Discovery" and not _is_plain_dry_run(setting)


def _directions(settings: Iterable[Setting]) -> set[str]:
    """Those that the plain section has rules for."""
    return {scope_of(each)[1] for each in settings if each.value and not each.ports and each.key not in MODES}


def _dry_directions(settings: Iterable[Setting]) -> set[str]:
    value = next((each.value.lower() for each in reversed([*settings]) if _is_plain_dry_run(each)), "no")
    return {_IN, _OUT} if value in values.YES else {value} & {_IN, _OUT}


def _admits(key: str) -> bool:
    """Whether this key keeps out whomever it does not let in."""
    return key in ("Allow", "AllowFile", "ConnectAllow") or RULES[key].is_knock


def names_clients(item: Item) -> bool:
    return (_admits(item.key) or RULES[item.key].only_admits) and item.value != "any"


def _is_closed(found: Iterable[Item], scope: Scope) -> bool:
    in_scope = (item for item in found if scope_of(item) == scope)
    return any(_admits(item.key) or (item.key in _DENIALS.values() and item.value == "any") for item in in_scope)


def _slots(ports: str) -> set[int]:
    return {slot for span in Ports.parse(ports).spans for slot in range(*span)}


def _ports(slots: Iterable[int]) -> str:
    return str(Ports.of(range(slot, slot + 1) for slot in slots))


class Editor:
    """`others` are the rules in a unit's other files, which stay. A target that `is_closed` needs no rule for that."""

    def __init__(self, entries: list[Entry], others: Sequence[Setting], in_unit: bool, is_closed: bool) -> None:
        self._entries, self._others, self._in_unit, self._is_closed = entries, others, in_unit, is_closed

    def _new(self, setting: Setting) -> Entry:
        return rule_text.entry(setting, self._in_unit)

    def _items(self, entries: Iterable[Entry]) -> dict[Item, Setting]:
        return items.of([*self._others, *_settings(entries)])

    def _only(self, each: Entry, kept: list[Item]) -> list[Entry]:
        """A line, with only some of its items."""
        if kept == items.of_one(each.setting):
            return [each]
        found = [item.value for item in kept]
        found = [" ".join(found)] if found and items.is_list(each.setting.key) else found
        lines = [self._new(each.setting._replace(value=value)) for value in found]
        return [line._replace(above=each.above, beside=each.beside) for line in lines[:1]] + lines[1:]

    def _without(self, entries: Iterable[Entry], unwanted: Iterable[Item]) -> list[Entry]:
        gone = set(unwanted)
        kept = ((each, [item for item in items.of_one(each.setting) if item not in gone]) for each in entries)
        return [line for each, rest in kept for line in self._only(each, rest)]

    def _replaced(self, given: list[Setting], scopes: set[Scope] | None) -> list[Entry]:
        """An empty value stays in a unit, where it clears a rule of another file that would else come back."""
        old = {(each.setting.ports, each.setting.key, each.written): each for each in self._entries}
        keys = {(each.ports, each.key) for each in given}

        def stays(setting: Setting) -> bool:
            return scopes is not None and scope_of(setting) not in scopes and (setting.ports, setting.key) not in keys

        kept = [each for each in self._entries if stays(each.setting) or (self._in_unit and not each.written)]
        new = map(self._new, given)
        return kept + [old.get((each.setting.ports, each.setting.key, each.written), each) for each in new]

    def _added(self, entries: list[Entry], given: list[Setting]) -> list[Entry]:
        earlier, new = self._items(entries), items.of(given)
        for scope in {scope_of(item) for item in new if _admits(item.key)}:
            is_said = any(scope_of(item) == scope and item.value == "any" for item in new)
            is_open = any(scope_of(item) == scope for item in earlier) and not _is_closed(earlier, scope)
            if is_open and not is_said and not self._is_closed:
                flag = "--connect-" if scope[1] == _OUT else "--"
                cause = "these rules pass whatever they do not deny, and this would shut out all others"
                raise Error(f"{cause}; add {flag}allow any to keep them, or {flag}deny any if that is what you want")
        # A deny would win the tie with an allow of the same address, and nobody can knock under Deny=any.
        overruled = {item._replace(key=_DENIALS[item.key]) for item in new if item.key in _DENIALS}
        overruled |= {Item(item.ports, "Deny", "any") for item in new if RULES[item.key].is_knock}
        single = {(each.ports, each.key) for each in given if not items.adds_up(each.key)}
        overruled |= {item for each in entries for item in items.of_one(each.setting) if item[:2] in single}
        entries = self._without(entries, overruled - new.keys())
        return entries + self._without(map(self._new, given), earlier)

    def _removed(self, entries: list[Entry], given: list[Setting]) -> list[Entry]:
        """Removing the last client must not let everyone in, so a rule that says so takes its place."""
        earlier, unwanted = self._items(entries), items.of(given)
        entries = self._without(entries, unwanted)
        later = self._items(entries)
        for ports, direction in sorted({scope_of(item) for item in unwanted if _admits(item.key)}):
            if _is_closed(earlier, (ports, direction)) and not _is_closed(later, (ports, direction)):
                is_needless = self._is_closed and all(item.ports not in ("", ports) for item in later)
                closing = Setting("ConnectDeny" if direction == _OUT else "Deny", "any", "", "", ports)
                entries += [] if is_needless else [self._new(closing)]
        return entries

    def _changed(self, entries: list[Entry], how: How, given: list[Setting]) -> list[Entry]:
        return self._added(entries, given) if how is How.ADD else self._removed(entries, given)

    def _changed_for_ports(self, entries: list[Entry], how: How, given: list[Setting], ports: str) -> list[Entry]:
        """Ports that get a section of their own start with the rules that they had, so that no client is lost."""
        wanted = _slots(ports)
        sections = dict.fromkeys(each.ports for each in (*self._others, *_settings(entries)) if each.ports)
        shares = {section: _slots(section) & wanted for section in sections}
        shares[""] = wanted.difference(*shares.values())
        for source, share in ((source, share) for source, share in shares.items() if share):
            part, rest = _ports(share), _ports(_slots(source) - share) if source else ""
            placed = [each._replace(ports=part) for each in given]
            if part == source:
                outside = [each for each in entries if each.setting.ports != part]
                entries = self._changed(entries, how, placed) if given else outside
                continue
            for other in (each for each in self._others if source and each.ports == source):
                raise Error(f"{other.place}: this rule is for port {source} as a whole; give all of those to --port")
            inherited = [self._new(each) for each in self._others if not source]
            copied = [
                each.moved_to(part)
                for each in (*inherited, *entries)
                if scope_of(each.setting) == (source, _IN) and each.written and _can_move(each.setting)
            ]
            if copied and not source and _IN in _dry_directions([*self._others, *_settings(entries)]):
                copied.append(self._new(Setting("DryRun", "yes", "", "", part)))
            narrowed = [each.moved_to(rest) if source and each.setting.ports == source else each for each in entries]
            changed = self._changed([*narrowed, *copied], how, placed) if given else narrowed
            entries = entries if changed == [*narrowed, *copied] else changed
        return entries

    def _present(self, entries: list[Entry]) -> set[str]:
        return _directions([*self._others, *_settings(entries)]) | ({_IN} if self._is_closed else set())

    def _dry_after(self, edit: Edit, present: set[str]) -> set[str]:
        """A dry run holds only for the rules that it is given with, or that it held for."""
        old, given = _settings(self._entries), _directions(edit.rules)
        asked, dry = _dry_directions(edit.rules), _dry_directions(old)
        if edit.how is How.RESTORE:
            return asked
        if edit.how is How.REPLACE and self._is_closed and all(e.key in MODES and not e.ports for e in edit.rules):
            return asked  # With no rules, the command is about the default.
        if edit.how is How.REPLACE:
            return (asked & given) | (dry - given)
        if edit.how is How.REMOVE:
            return dry - asked
        return (dry & self._present(self._entries)) | (asked & (given or present))

    def _with_dry_run(self, entries: list[Entry], edit: Edit) -> list[Entry]:
        entries = [each for each in entries if not _is_plain_dry_run(each.setting)]
        present = self._present(entries)
        if dry := self._dry_after(edit, present) & present:
            entries.append(self._new(Setting("DryRun", "yes" if dry == present else dry.pop(), "", "")))
        return entries

    def apply(self, edit: Edit, faults: Iterable[Fault]) -> list[Entry]:
        """A faulty line may have kept somebody out, so it goes only if the rules around it are replaced too."""
        scopes = {scope_of(each) for each in edit.rules if each.key not in MODES} if edit.how is How.REPLACE else set()
        for fault in faults if edit.how is not How.RESTORE else ():
            if (fault.ports, _OUT if fault.is_outgoing else _IN) not in scopes:
                raise fault.error
        entries = self._entries
        if edit.how is How.REPLACE:
            entries = self._replaced(edit.rules, scopes)
        elif edit.how is How.RESTORE:
            entries = self._without(self._replaced(edit.rules, None), items.of(self._others))
        else:
            for ports in dict.fromkeys([each.ports for each in edit.rules] or [edit.ports]):
                given = [each for each in edit.rules if each.ports == ports and not _is_plain_dry_run(each)]
                if ports:
                    entries = self._changed_for_ports(entries, edit.how, given, ports)
                else:
                    entries = self._changed(entries, edit.how, given)
        return self._with_dry_run(entries, edit)
