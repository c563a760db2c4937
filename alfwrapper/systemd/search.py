"""Finds units by their files: those that mention alfwrapper, even in a file with an error, and those a name means."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..errors import Error
from ..files import ini, text
from . import names, units
from .origin import Origin

_PATTERNS = ("*.service", "*.socket", "*.d/*.conf")
_MENTION = re.compile(r"alfwrap|\[x-alf", re.IGNORECASE)  # Loose, so that a misspelt section is found too.


class Found(NamedTuple):
    unit: str  # For a drop-in, the name of its folder, which may be a template's or a prefix.
    path: str
    text: str


def settings_in(path: str) -> str:
    """A file's lines without the comments. Empty if it cannot be read, such as in a home on NFS."""
    with suppress(Error):
        content = text.decode(text.read_bytes(path, ini.MAX_BYTES, "a unit"))
        return "\n".join(line for _, line in ini.logical_lines(content))
    return ""


def mentions_us(path: str) -> bool:
    with suppress(Error):
        if _MENTION.search(text.read_bytes(path, ini.MAX_BYTES, "a unit").decode("latin-1")):  # The quick test first.
            return bool(_MENTION.search(settings_in(path)))
    return False


def files_in(folders: Iterable[str]) -> Iterator[Found]:
    """A folder that has two names is searched under the first."""
    distinct: dict[str, str] = {}
    for folder in folders:
        distinct.setdefault(os.path.realpath(folder), folder)
    for folder in distinct.values():
        for path in sorted(path for each in _PATTERNS for path in glob.glob(f"{glob.escape(folder)}/{each}")):
            if mentions_us(path):
                yield Found(os.path.relpath(path, folder).split("/")[0].removesuffix(".d"), path, settings_in(path))


def has_rules(unit: units.Unit) -> bool:
    return any(line.section.lower().startswith("x-alf") for line in unit.lines)


def unit_meant(name: str) -> str:
    """A bare name means the service, unless there is none, or only the socket unit has rules."""
    if "/" in name or names.full(name) == name:
        return name
    found = {}
    for kind in ("service", "socket"):
        with suppress(units.NoSuchUnit):
            found[kind] = has_rules(Origin([], unit=f"{name}.{kind}").read_unit())
    return f"{name}.{max(found, key=found.__getitem__, default='service')}"


def instances_of(service: str) -> list[str]:
    """Those of the template with a service's name, running or not: one for each file that the template asserts."""
    stem, found = service.removesuffix(".service"), []
    with suppress(Error):
        for line in units.Unit(f"{stem}@.service", user=False).values("Unit", "AssertPathExists"):
            before, specifier, after = line.value.partition("%I")
            for path in glob.glob(f"{before}**{after}", recursive=True) if specifier and before.count("/") > 2 else ():
                instance = path[len(before) : len(path) - len(after)].replace("/", "-")
                found.append(f"{stem}@{instance}.service")
    return found
