"""Rules as they were read. With that they can be built again after their files have changed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import Error
from .files import Size
from .model import Policy, Setting

if TYPE_CHECKING:
    from ..addresses.sets import AddressSet
    from ..addresses.sets.definition import Definition


class Reading(NamedTuple):
    settings: list[Setting]
    sets: dict[str, tuple[str, str]]  # By name: the path and the text of its file.
    sizes: dict[str, Size]  # By a list's path.
    purpose: str  # See FileReader.
    slots: list[int]

    @classmethod
    def of(cls, policy: Policy) -> Reading:
        settings = [each._replace(folder=os.path.abspath(each.folder)) for each in policy.settings]
        sets = {name: (each.definition.path, each.definition.text) for name, each in policy.address_sets.items()}
        return cls(settings, sets, policy.files.sizes, policy.files.purpose, sorted(policy.slots or ()))

    @classmethod
    def from_json(
        cls, settings: Any = (), sets: Any = (), sizes: Any = (), purpose: Any = "", slots: Any = ()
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
        )

    def definition(self, name: str) -> Definition | None:
        from ..addresses.sets.definition import parse_definition

        return parse_definition(name, *self.sets[name]) if name in self.sets else None

    def require_no_lost_text(self, found: AddressSet) -> None:
        """Against the set's file as it was in this reading."""
        from ..addresses.sets.definition import widening

        if (before := self.definition(found.name)) and (cause := widening(before, found.definition)):
            raise Error(f"{cause}; restore it, or if that is right, use --force")
