"""Rules for the ports that only a unit's refused rules name. The service may have moved there."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ...addresses.ports import Ports
from ...errors import Error
from ...files import ini
from ...files.text import read_bytes
from ...rules import building
from ...rules.files import FileReader
from ...rules.model import Setting
from ...systemd import checks
from ...systemd.origin import PORTS, RULES_FILE, Origin
from .copies import Rules


def _slots(texts: Iterable[str]) -> set[int]:
    slots: set[int] = set()
    for text in set(texts):
        with suppress(ValueError):
            slots.update(*(range(*span) for span in Ports.parse(text).spans))
    return slots


def _text(slots: set[int]) -> str:
    return str(Ports.of(range(slot, slot + 1) for slot in slots))


def _lines(settings: list[Setting]) -> set[tuple[str, str]]:
    return {(each.key, each.value) for each in settings if not each.is_gap}


def _sections(settings: list[Setting]) -> dict[str, list[Setting]]:
    found: dict[str, list[Setting]] = {}
    for setting in (each for each in settings if each.ports):
        found.setdefault(setting.ports, []).append(setting)
    return found


def _ports_in_headers(origin: Origin) -> Iterator[str]:
    """For rules that cannot be parsed: whatever looks like a port in whatever looks like a section's header."""
    paths = [os.path.join(origin.folder, value) for key, value in origin.flags if key == RULES_FILE]
    if origin.unit:
        unit = origin.read_unit()
        paths += [*unit.paths, *(checks.lender(unit) or unit).paths]
    headers = [value for key, value in origin.flags if key == PORTS]
    for path in filter(os.path.isfile, paths):
        text = read_bytes(path, ini.MAX_BYTES, "a file").replace(b"\0", b"").decode("ascii", "ignore")
        headers += re.findall(r"(?im)^[ \t]*(?:\[|x-alf)([^]#;\n]*)", text.replace("\r", "\n"))
    for header in headers:
        yield from re.findall(r"(?i)\d+(?:-\d+)?(?::tcp|:udp)?", header)


class NewPorts:
    """`slots` are the ports that the rules are for, if those are known."""

    def __init__(self, origin: Origin, last: Rules, slots: set[int] | None) -> None:
        self._earlier = last.reading.settings
        self._present: dict[str, list[Setting]] = {}
        self._slots: set[int] = set()
        plain = last.outline.sections[0]
        if origin.xdp or (plain.is_enforced and (plain.conditions or not plain.open_to)):
            return  # The earlier rules keep strangers from every port that they do not name.
        try:
            self._present = _sections(origin.settings()) if origin.can_be_read_again else {}
            named = _slots(self._present)
        except Error:
            named = _slots(_ports_in_headers(origin))
        self._slots = named - _slots(_sections(self._earlier))
        if slots:
            self._slots &= slots.difference(last.reading.slots)

    def closed(self) -> list[Setting]:
        """The earlier rules, with the new ports closed to everyone."""
        return _with_closed(self._earlier, self._slots)

    def covered(self, reader: Callable[[], FileReader]) -> list[Setting]:
        """The earlier rules, with each new section that cannot have lost anything. The other new ports are closed."""
        earlier, added, left = self._earlier, [], set(self._slots)
        gone = {ports: _lines(each) for ports, each in _sections(earlier).items() if ports not in self._present}
        for ports, section in self._present.items():
            if not (slots := _slots([ports]) & left):
                continue
            # A section that has only moved is widened, because Knock= cannot stand in two.
            if source := next((old for old, lines in gone.items() if lines == _lines(section)), ""):
                both = _text(slots | _slots([source]))
                earlier = [each._replace(ports=both) if each.ports == source else each for each in earlier]
                gone[both] = gone.pop(source)
            elif _stands_alone(section, reader(), must_close=bool(gone)):
                text = _text(slots)
                added += [each._replace(ports=text) for each in section]
            else:
                continue
            left -= slots
        return _with_closed([*earlier, *added], left)


def _with_closed(settings: list[Setting], slots: set[int]) -> list[Setting]:
    return [*settings, Setting("Deny", "any", "", "", _text(slots))] if slots else settings


def _stands_alone(section: list[Setting], reader: FileReader, must_close: bool) -> bool:
    """One that may stand for a section that is gone `must_close` its ports, since it may lack that one's denials."""
    try:
        [part] = building.build(section, False, "no rules", reader).sections
    except Error:
        return False
    return not must_close or (part.admits_only_some and not part.dry_run)
