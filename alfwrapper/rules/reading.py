"""Rules as they were read. With that they can be built again after their files have changed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import Error
from .files import Size, ends_whole, has_halved
from .model import DENY, Policy, Setting

if TYPE_CHECKING:
    from ..addresses.sets import AddressSet
    from ..addresses.sets.definition import Definition


_WRITTEN = "written"  # The source that stands for all addresses in rules and in sets' own files.


def _denials(policy: Policy) -> dict[str, int]:
    denied = [each for part in policy.parts for each in (*part.addresses, *part.outgoing) if each.listing == DENY]
    found = {_WRITTEN: sum(each.size for each in denied if not (each.locate or each.is_inherited))}
    found.update((path, size.entries) for path, size in policy.files.sizes.items() if size.denies)
    locators = {each.locate for each in denied}
    denied_sets = [each for each in policy.address_sets.values() if each.locate in locators]
    for source, count in (item for each in denied_sets for item in each.sizes):
        if source.key == "Address":
            found[_WRITTEN] += count
        elif source.refresh:
            found[str(source)] = count
    return found


class Reading(NamedTuple):
    settings: list[Setting]
    sets: dict[str, tuple[str, str]]  # By name: the path and the text of its file.
    sizes: dict[str, Size]  # By a list's path.
    purpose: str  # See FileReader.
    slots: list[int]
    denials: dict[str, int]  # How many entries the deny rules have from each source.

    @classmethod
    def of(cls, policy: Policy) -> Reading:
        settings = [each._replace(folder=os.path.abspath(each.folder)) for each in policy.settings]
        sets = {name: (each.definition.path, each.definition.text) for name, each in policy.address_sets.items()}
        return cls(
            settings, sets, policy.files.sizes, policy.files.purpose, sorted(policy.slots or ()), _denials(policy)
        )

    @classmethod
    def from_json(
        cls, settings: Any = (), sets: Any = (), sizes: Any = (), purpose: Any = "", slots: Any = (), denials: Any = ()
    ) -> Reading:
        """Raises TypeError or ValueError."""
        return cls(
            [Setting(*map(str, each)) for each in settings],
            {name: (str(path), str(text)) for name, (path, text) in dict(sets).items()},
            {
                path: Size(int(entries), bool(ends), bool(denies))
                for path, (entries, ends, denies) in dict(sizes).items()
            },
            str(purpose),
            list(map(int, slots)),
            {source: int(count) for source, count in dict(denials).items()},
        )

    def definition(self, name: str) -> Definition | None:
        from ..addresses.sets.definition import parse_definition

        return parse_definition(name, *self.sets[name]) if name in self.sets else None

    def require_no_lost_text(self, found: AddressSet) -> None:
        """Against the set's file as it was in this reading."""
        from ..addresses.sets.definition import widening

        if (before := self.definition(found.name)) and (cause := widening(before, found.definition)):
            raise Error(f"{cause}; restore it, or if that is right, use --force")

    def require_nothing_lost(self, policy: Policy) -> None:
        """What a source holds is checked where it is read. Here it is the rules, whose lines may be cut or gone."""
        earlier = {os.path.abspath(each.place): each.value for each in self.settings}
        last_lines = {each.place.rpartition(":")[0]: each for each in policy.settings if each.place}
        for path, setting in last_lines.items():
            old = earlier.get(os.path.abspath(setting.place), "")
            if old != setting.value and old.startswith(setting.value) and not ends_whole(path):
                fix = "restore it, or if that is right, end the line"
                raise Error(f"{setting.place}: the file ends in the middle of what this line said before; {fix}")
        if all(part.admits_only_some for part in policy.parts):
            return
        now = _denials(policy)
        left = sum(count if source == _WRITTEN else self.denials.get(source, count) for source, count in now.items())
        if has_halved(before := sum(self.denials.values()), left):
            raise Error(f"the deny rules shrank from {before:,} entries to {left:,}; restore them, or use --force")
