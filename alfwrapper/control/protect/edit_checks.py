"""Whether the rules that `protect` is given are sound, and whether --add and --remove achieve what they say."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ...addresses import prefixes
from ...addresses.ports import Ports
from ...errors import Error, warn
from ...rules import building, items, ranges, unsaid, verdict
from ...rules.files import FileReader
from ...rules.items import Item
from ...rules.model import ALLOW, DENY, TRUST, Policy
from ...rules.table import RULES, quote
from .editing import Edit, How

NO_RULES = "no rules; give some, like --allow localhost"
_LISTINGS = {"Allow": (ALLOW, TRUST), "Trust": (TRUST,), "Deny": (DENY,)}


def require_readable(edit: Edit) -> None:
    """What is removed may name a file or a set that is gone, so those are not read."""
    files = FileReader()
    for setting in edit.rules:
        try:
            items.values_of(setting)
            if edit.how is How.ADD:
                RULES[setting.key].apply(Policy(False, files), setting)
        except ValueError as error:
            raise Error(f"{quote(setting)}: {error}") from None


def build_alone(edit: Edit, is_machine: bool = False) -> Policy:
    """The given rules without the present ones, so that an error quotes the flag and not a line that is not written."""
    policy = building.build(edit.settings, False, NO_RULES, were_in_force=True, machine=is_machine)
    gaps, others = [each for each in edit.settings if each.is_gap], set(unsaid.openings(policy, []))
    for cause in (cause for cause in unsaid.openings(policy, gaps) if cause not in others):
        raise Error(cause)  # The gaps are not written, so nothing else would see them.
    return policy


def _sections(policy: Policy, item: Item) -> list[Policy]:
    """Those that hold for the ports of an item."""
    if not item.ports:
        return [policy]
    wanted = Ports.parse(item.ports)
    named = [each for each in policy.sections if each.ports and each.ports.overlaps(wanted)]
    return named or [policy]


def _deciding(policy: Policy, item: Item, listings: tuple[int, ...]) -> Iterator[str]:
    """The rules that give an item's address one of these listings. The flat ranges are asked first, for speed."""
    with suppress(ValueError):
        prefix = prefixes.parse_prefix(item.value)[0]
        for section in _sections(policy, item):
            is_likely = ranges.of(section)[prefix.version].find(prefix.network) >> 6 in listings
            if is_likely and (found := verdict.configured(section, prefix)).listing in listings:
                yield found.rule


def _check_added(policy: Policy, item: Item) -> None:
    for rule in _deciding(policy, item, (DENY,)) if item.key == "Allow" else ():
        raise Error(f"{item} would have no effect, because of {rule}; to let it in regardless, use --trust")
    for rule in _deciding(policy, item, (TRUST,)) if item.key == "Deny" else ():
        raise Error(f"{item} would have no effect, because of {rule}; remove or narrow that first")


def _remains(policy: Policy, item: Item, later: dict[tuple[str, ...], Item]) -> Iterator[str]:
    """Why what an item did would go on."""
    for rule in _deciding(policy, item, _LISTINGS[item.key]) if item.key in _LISTINGS else ():
        opposite = "allow" if item.key == "Deny" else "deny"
        yield f"{rule} covers {item.value}; remove or narrow that, or use --add --{opposite} {item.value}"
    if not item.ports and (other := later.get(item[1:])):
        yield f"the section for port {other.ports} has this rule; to remove it there, add --port '{other.ports}'"
    if not items.adds_up(item.key) and (other := later.get(item[:2])):
        yield f"the rule is {other}; give that value"


def require_effect(edit: Edit, earlier: set[Item], policy: Policy, force: bool = False) -> None:
    """Removing what is not there is no error, unless another rule does the same."""
    asked, later = items.of(edit.rules), items.of(policy.settings)
    for item in asked if edit.how is How.ADD else ():
        _check_added(policy, item)
    if edit.how is not How.REMOVE:
        return
    for item, setting in later.items():
        if item in asked or (edit.ports and item.ports == edit.ports):
            raise Error(f"{setting.place}: `protect` did not write {item}; take it out there, and run `reload`")
    was_narrower = {item[1:] for item in earlier if item.ports and item not in later} - {("Allow", "any")}
    if edit.ports and was_narrower and not force and any(map(policy.says_everyone, prefixes.BITS)):
        fix = "to close it, give it --deny any, or else use --force"
        raise Error(f"without its section, port {edit.ports} would be open to everyone, as the other ports are; {fix}")
    index: dict[tuple[str, ...], Item] = {part: item for item in later for part in (item[:2], item[1:])}
    for item in asked:
        if cause := next(_remains(policy, item, index), ""):
            if item not in earlier:
                raise Error(f"{item} is not among the rules, but {cause}")
            warn(f"{item} is removed, but {cause}")
