"""Finds and parses a set's file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ...errors import Error
from ...files import ini
from .. import values
from . import sources

SECTION = "Set"
SYSTEM_FOLDER = "/etc/alfwrapper/sets"
SHIPPED_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shipped")
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
_OPTIONS = ("Select", "Match", "Refresh", "MayBeEmpty")
_KEYS = (*sources.KINDS, *_OPTIONS)

_Value = TypeVar("_Value")


class Source(NamedTuple):
    """One Address= line, or one file, host name, URL, country or AS number."""

    key: str
    value: str
    place: str
    refresh: float = 0  # Seconds. It is 0 for a source that is read together with the rules.
    select: str = ""
    match: str = ""
    may_be_empty: bool = False

    def __str__(self) -> str:
        return f"{self.key}={sources.without_secrets(self.value) if self.key == 'URL' else self.value}"


class Definition(NamedTuple):
    name: str
    path: str
    sources: list[Source]
    text: str  # The whole file. It may hold secrets.

    @property
    def fetched_sources(self) -> list[Source]:
        return [source for source in self.sources if source.refresh]


def folders() -> list[str]:
    """Where sets are looked for. The first file with the right name is used."""
    if os.geteuid() == 0:
        return [SYSTEM_FOLDER, SHIPPED_FOLDER]
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [f"{config}/alfwrapper/sets", SYSTEM_FOLDER, SHIPPED_FOLDER]


def _find(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise Error(f"@{name[:100]}: a set's name has up to 64 letters, digits and _.- and does not start with . or -")
    for folder in folders():
        path = f"{folder}/{name}.set"
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            # A system service's user often has a home that it cannot enter. Any other folder may hide an override.
            if folder != SYSTEM_FOLDER and not os.path.exists(folder):
                continue
            raise Error(f"{path}: {error.strerror}; make the folder readable") from None
        return path
    from difflib import get_close_matches
    from glob import glob

    known = [file[len(folder) + 1 : -len(".set")] for folder in folders() for file in glob(f"{folder}/*.set")]
    likely = get_close_matches(name.lower(), known, 1, 0.7)
    fix = f"did you mean @{likely[0]}? If not, create" if likely else "create"
    raise Error(f"@{name}: no such set; {fix} {folders()[0]}/{name.removesuffix('.set')}.set")


def _unknown_key(key: str) -> str:
    from difflib import get_close_matches

    spellings = {known.lower(): known for known in _KEYS}
    likely = get_close_matches(key.lower()[:100], spellings, 1)
    fix = f"did you mean {spellings[likely[0]]}=?" if likely else f"the keys are {', '.join(_KEYS)}"
    return f"unknown key {key[:100]}=; {fix}"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" else text


def _lines(path: str, content: str) -> list[ini.Line]:
    """Unlike systemd, this refuses what it does not understand, so that no source is lost in silence."""
    lines, in_section = [], False
    for number, text in ini.logical_lines(content):
        key, equals, value = (part.strip() for part in text.partition("="))
        if text == f"[{SECTION}]":
            in_section = True
        elif text.startswith("["):
            raise Error(f"{path}:{number}: {text[:100]}: the only section header is [{SECTION}], on a line of its own")
        elif not text:
            continue
        elif not equals:
            raise Error(f"{path}:{number}: write KEY=VALUE, like Address=192.0.2.0/24; a plain list goes in File=")
        elif key not in _KEYS:
            raise Error(f"{path}:{number}: {_unknown_key(key)}")
        elif not in_section:
            raise Error(f"{path}:{number}: {key}= does nothing here; put it under [{SECTION}]")
        else:
            is_expression = key in ("Select", "Match")  # Quotes have a meaning there.
            lines.append(ini.Line(SECTION, key, value if is_expression else _unquoted(value), path, number))
    return ini.effective(lines, SECTION)


def _parse(line: ini.Line, parser: Callable[[str], _Value]) -> _Value:
    try:
        return parser(line.value)
    except ValueError as error:
        raise Error(f"{line.place}: {str(Source(line.key, line.value, line.place))[:100]}: {error}") from None


def _check_match(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}; use Python's syntax") from None
    if groups > 2:
        raise ValueError("a pattern has at most two groups; write the others as (?:...)")
    return pattern


def _options(lines: list[ini.Line]) -> dict[str, ini.Line]:
    options: dict[str, ini.Line] = {}
    has_lists = any(line.key in sources.LISTS for line in lines)
    for line in lines:
        if line.key in options:
            raise Error(f"{line.place}: {line.key}= applies to the whole set; give it once, or make a second set")
        if line.key in ("Select", "Match") and not has_lists:
            raise Error(f"{line.place}: {line.key}= applies to File= and URL=; add one of those, or remove this line")
        if line.key in _OPTIONS:
            options[line.key] = line
    return options


def parse_definition(name: str, path: str, text: str) -> Definition:
    """This reads no file. `path` is for messages, and relative paths start at its folder."""
    lines = _lines(path, text)
    options = _options(lines)
    select = options["Select"].value if "Select" in options else ""
    match = _parse(options["Match"], _check_match) if "Match" in options else ""
    refresh = _parse(options["Refresh"], values.duration) / values.SECOND if "Refresh" in options else 0
    may_be_empty = "MayBeEmpty" in options and _parse(options["MayBeEmpty"], values.boolean)
    found: dict[tuple[str, str], Source] = {}
    for line in lines:
        if line.key in _OPTIONS:
            continue
        kind = sources.KINDS[line.key]
        for value in _parse(line, kind.parse):
            source = Source(line.key, value, line.place, may_be_empty=may_be_empty)
            if kind.default_refresh:
                source = source._replace(refresh=refresh or kind.default_refresh)
            if line.key in sources.LISTS:
                source = source._replace(select=select, match=match)
            if line.key == "File":
                source = source._replace(value=os.path.join(os.path.dirname(path), value))
            found.setdefault((source.key, source.value), source)
    if not found and not may_be_empty:
        raise Error(f"{path}:1: the set has no sources; add a line like Address=192.0.2.0/24 under [{SECTION}]")
    return Definition(name, path, list(found.values()), text)


def read_definition(name: str) -> Definition:
    path = _find(name)
    return parse_definition(name, path, ini.read_text(path))
