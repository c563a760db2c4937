"""Lets a unit that has started before start again when its rules, lists or keys are broken or refused."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...errors import Error, warn
from ...rules import opening, review
from ...rules.files import FileReader, list_identity
from ...rules.model import Policy, Setting
from ...rules.reading import Reading
from ...systemd.origin import Origin
from .copies import DAMAGE, Copies, Rules

if TYPE_CHECKING:
    from ...addresses.lists import AddressList
    from ...addresses.sets import AddressSet
    from ...addresses.sets.definition import Definition
    from ...knock.keys import Key


class _ForgivingReader(FileReader):
    """With `distrust`, it takes the copy of each list and set, even if the file can be read."""

    def __init__(self, copies: Copies, purpose: str, last: Rules | None, distrust: bool = False) -> None:
        self._last = last.reading if last else Reading.from_json()
        super().__init__(self._last.sizes, purpose)
        self._copies, self._distrust = copies, distrust

    def read_list(self, path: str, limit: int, denies: bool, **how: Any) -> AddressList:
        identity = list_identity(path, how)
        try:
            entries = super().read_list(path, limit, denies, **how)
            self.sizes[identity[0]].require_not_cut(path, self._last.sizes.get(identity[0]))
            if not self._distrust:
                return entries
            cause = Error(f"{path} has changed")
        except Error as error:
            cause = error
        try:
            codes, stamp, saved = self._copies.of_list(identity)
            if not denies:
                from ...addresses.lists import ended_in

                ended = ended_in(path, **how)
                codes = {key: [code for code in each if code not in ended[int(key)]] for key, each in codes.items()}
            entries = self.use_copy(identity, codes, self._last.sizes.get(identity[0]))
        except DAMAGE:
            raise cause from None
        if not self._distrust or stamp != self.stamps.get(identity[0]):
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(saved))
            self.problems.append(f"started with the last good copy of a list, from {when}: {cause}")
        return entries

    def read_set(self, name: str, denies: bool, definition: Definition | None = None) -> AddressSet:
        try:
            if not self._distrust:
                self._last.require_no_lost_text(found := super().read_set(name, denies))
                if found.doubts and name in self._last.sets and self._last.sets[name][1] != found.definition.text:
                    raise Error(found.doubts[0])
                return found
        except Error as error:
            if name not in self._last.sets:
                raise
            self.problems.append(f"started with the last good copy of @{name}: {error}")
        return super().read_set(name, denies, self._last.definition(name))

    def read_key(self, path: str) -> Key | None:
        try:
            return super().read_key(path)
        except Error as error:
            self.problems.append(f"started without a key, so its knocks are refused: {error}")
            return None


class _Start:
    """A start of a unit that has started before."""

    def __init__(self, origin: Origin, copies: Copies, purpose: str, slots: set[int] | None) -> None:
        self._origin, self._copies, self._purpose, self._slots = origin, copies, purpose, slots
        self._last = copies.rules(purpose)

    def _reader(self, distrust: bool = False) -> FileReader:
        return _ForgivingReader(self._copies, self._purpose, self._last, distrust)

    def _read(self, earlier: list[Setting] | None = None, distrust: bool = False) -> Policy:
        policy = self._origin.read(self._reader(distrust), self._slots, earlier)
        if self._last:
            self._last.reading.require_nothing_lost(policy)
            for cause in opening.unsaid(self._last.outline, policy, policy.slots):
                raise Error(cause)
        return policy

    def _fallbacks(self) -> list[tuple[list[Setting], bool]]:
        """Settings to try in turn, and whether to distrust the files. Those come first, since they may revoke."""
        if not self._last:
            return [(self._origin.settings(), False)] if self._copies.has_unknown_rules else []
        from .new_ports import NewPorts

        new_ports = NewPorts(self._origin, self._last, self._slots)
        covered, closed = new_ports.covered(self._reader), new_ports.closed()
        choices = [covered] if covered == closed else [covered, closed]
        return [(settings, distrust) for settings in choices for distrust in (False, True)]

    def _covers_new_sockets(self, policy: Policy) -> bool:
        """A section for a port that is gone may have been meant for a new one, which must then be closed too."""
        slots, known = policy.slots or set(), self._last.reading.slots if self._last else ()
        new = [policy.section(slot) for slot in slots.difference(known)] if known else []
        is_stale = any(part.ports and not any(map(part.ports.covers, slots)) for part in policy.sections)
        if is_stale:
            return all(part.admits_only_some for part in new)
        return all(part.filters_incoming for part in new)

    def policy(self) -> Policy:
        try:
            return self._read()
        except Error as error:
            cause = error
        with suppress(Error):
            self._slots = self._slots or self._origin.slots()
            for settings, distrust in self._fallbacks():
                with suppress(Error):
                    if self._covers_new_sockets(policy := self._read(settings, distrust)):
                        policy.files.problems.insert(0, f"started with the rules that were last in force: {cause}")
                        return policy
        raise cause


def read(
    origin: Origin, unit: str, purpose: str = "", slots: set[int] | None = None, falls_back: bool = True
) -> Policy:
    """The rules to start with. It prints their warnings. Without a unit, nothing is forgiven.

    `purpose` is as for a FileReader, and `slots` as for an Origin.
    """
    if not (copies := Copies(unit)).has_started:
        policy = origin.read(FileReader(purpose=purpose), slots)
    elif not falls_back:
        policy = origin.read(_ForgivingReader(copies, purpose, None), slots)
    else:
        policy = _Start(origin, copies, purpose, slots).policy()
        command = f"run `alfwrapper reload {os.path.basename(unit)} --force`"
        policy.files.problems[:] = [each.replace("use --force", command) for each in policy.files.problems]
    for warning in (*policy.files.problems, *policy.warnings, *review.at_start(policy)):
        warn(warning)
    return policy


def remember(policy: Policy, unit: str) -> None:
    """Call it once these rules are in force for the unit. If they cannot be stored, it only warns."""
    if unit:
        Copies(unit).save(policy)
